---
# The binary, on the machine that runs Ansible.
cmde_binary: cmde

# For each role that a host has: its options, and for all but a dispatcher its token.
#   cmde_components:
#     executor:
#       options: --slots 4 --only-when-idle
#       token: "{{ vault_executor_token }}"
#       environment: {TZ: Europe/Oslo}
cmde_components: {}

# Another root, such as that of a disk image. Nothing is started there.
cmde_root: ""
