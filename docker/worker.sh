#!/bin/sh
# Waits for mpiexec to log in. The keys are made here, in a volume that only the two nodes share,
# so that the image holds none.
set -eu
cd ~/.ssh
for key in host_key id_ed25519; do
    [ -f "$key" ] || ssh-keygen -q -t ed25519 -N "" -f "$key"
done
cp id_ed25519.pub authorized_keys
echo "[worker]:2222 $(cat host_key.pub)" > known_hosts
exec /usr/sbin/sshd -D -e -f /dev/null -p 2222 -h "$PWD/host_key" \
    -o PidFile=none -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no
