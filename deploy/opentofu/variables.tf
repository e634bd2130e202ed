variable "token" {
  description = "From `cmde invite executor --reusable --expires 30d`. Whoever can read a machine's user data, or the state, has it."
  type        = string
  sensitive   = true

  validation {
    condition     = can(regex("^cmde[0-9]+-[a-z2-7]+$", trimspace(var.token)))
    error_message = "That is no token: give all that `cmde invite executor` prints."
  }
}

variable "archive_url" {
  description = "Where the machines download the release archive."
  type        = string
}

variable "archive_sha256" {
  description = "The archive's checksum."
  type        = string

  validation {
    condition     = can(regex("^[0-9a-f]{64}$", var.archive_sha256))
    error_message = "Give the 64 digits in the archive's .sha256 file."
  }
}

variable "options" {
  description = "More options for `cmde executor`."
  type        = string
  default     = "--label spot"
}

variable "packages" {
  description = "What the jobs need of the distribution."
  type        = list(string)
  default     = []
}
