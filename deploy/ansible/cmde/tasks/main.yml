---
- name: Check the roles
  ansible.builtin.assert:
    that: cmde_components.keys() | reject('in', roles) | list == []
    fail_msg: "The keys of cmde_components are among {{ roles | join(', ') }}."
    quiet: true
  vars:
    roles: [dispatcher, channel-memory, checkpoint-server, executor]

- name: Make the directories
  ansible.builtin.file:
    path: "{{ cmde_root }}{{ item }}"
    state: directory
    mode: "0755"
  loop: [/usr/local/bin, /etc/cmde, /etc/sysusers.d, /etc/systemd/system]

- name: Install the binary and the units
  ansible.builtin.copy:
    src: "{{ item.from }}"
    dest: "{{ cmde_root }}{{ item.to }}"
    mode: "{{ item.mode | default('0644') }}"
  loop:
    - {from: "{{ cmde_binary }}", to: /usr/local/bin/cmde, mode: "0755"}
    - {from: cmde.conf, to: /etc/sysusers.d/}
    - {from: cmde@.service, to: /etc/systemd/system/}
    - {from: cmde-backup.service, to: /etc/systemd/system/}
    - {from: cmde-backup.timer, to: /etc/systemd/system/}
  register: cmde_installed

- name: Make the users
  ansible.builtin.command:
    argv: [systemd-sysusers, "--root={{ cmde_root or '/' }}", cmde.conf]
  register: cmde_users
  changed_when: "'Creating' in cmde_users.stderr"

- name: Write each component's options and token
  ansible.builtin.template:
    src: component.env.j2
    dest: "{{ cmde_root }}/etc/cmde/{{ item.key }}.env"
    mode: "0600"
  loop: "{{ cmde_components | dict2items }}"
  no_log: true
  register: cmde_written

- name: Enable the units
  ansible.builtin.command:
    argv: "{{ ['systemctl', '--root=' ~ (cmde_root or '/'), 'enable'] + cmde_units }}"
  when: cmde_units | length > 0
  register: cmde_enabled
  changed_when: "'Created symlink' in cmde_enabled.stderr"

- name: Start them, and again after a change
  ansible.builtin.systemd_service:
    name: "{{ item }}"
    state: "{{ 'restarted' if cmde_installed is changed or cmde_written is changed else 'started' }}"
    daemon_reload: "{{ cmde_installed is changed }}"
  loop: "{{ cmde_units }}"
  when: cmde_root == ""
