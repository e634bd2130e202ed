# Renders user data for any cloud. A machine that is shut down hands its ranks over.
terraform {
  required_version = ">= 1.5"
}

locals {
  # The address and the checksum are its arguments, and never its code.
  install = <<-EOT
    cd "$(mktemp -d)"
    curl --fail --silent --show-error --location --retry 10 --output archive --url "$1"
    echo "$2  archive" | sha256sum --check
    tar -xzf archive --strip-components=1
    install cmde /usr/local/bin/
    install -m 644 deploy/systemd/cmde@.service /etc/systemd/system/
    install -m 644 -D deploy/systemd/cmde.conf /etc/sysusers.d/cmde.conf
    systemd-sysusers cmde.conf
    systemctl enable --now --no-block cmde@executor
  EOT

  config = {
    packages = concat(["curl"], var.packages)
    write_files = [{
      path        = "/etc/cmde/executor.env"
      permissions = "0600"
      content     = "CMDE_TOKEN=${trimspace(var.token)}\nOPTIONS=\"${replace(var.options, "/[\"\\\\]/", "\\$0")}\"\n"
    }]
    runcmd = [["sh", "-ec", local.install, "install", var.archive_url, var.archive_sha256]]
  }
}

output "user_data" {
  description = "A cloud-config document, for an instance or a launch template."
  value       = "#cloud-config\n${yamlencode(local.config)}"
  sensitive   = true
}
