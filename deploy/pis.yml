# Installs fedmq on each Pi from deploy/wheelhouse, and starts its agent. The Pis need no internet.
#   ansible-playbook -i deploy/inventory.ini deploy/pis.yml -e joins=$PWD/BROKER_FOLDER
# Each host is named as its device is, and gets only its own join file.
- name: Set up fedmq agents
  hosts: pis
  become: true
  vars:
    agent_options: []  # Such as ["--hours", "22:00-06:00"].
    wheelhouse: "{{ playbook_dir }}/wheelhouse"
  tasks:
    - name: Check for a 64-bit system
      ansible.builtin.assert:
        that: ansible_facts.architecture == "aarch64" and ansible_facts.userspace_bits == "64"
        fail_msg: torch needs a 64-bit system; flash Raspberry Pi OS Lite (64-bit).

    - name: Copy the wheels
      ansible.builtin.copy:
        src: "{{ wheelhouse }}/"
        dest: /var/cache/fedmq-wheels/
        mode: "0644"

    - name: Install fedmq in /opt/fedmq
      ansible.builtin.command: sh /var/cache/fedmq-wheels/install.sh
      changed_when: true

    - name: Start the agent
      block:
        - name: Copy the join file
          ansible.builtin.copy:
            src: "{{ joins }}/{{ inventory_hostname }}.join"
            dest: /run/fedmq.join
            mode: "0600"
          diff: false

        - name: Install the service
          ansible.builtin.command:
            argv: "{{ ['/opt/fedmq/bin/fedmq', 'service', 'install', '--join', '/run/fedmq.join']
              + agent_options }}"
          changed_when: true
      always:
        - name: Remove the join file, of which the service has a copy
          ansible.builtin.file:
            path: /run/fedmq.join
            state: absent
