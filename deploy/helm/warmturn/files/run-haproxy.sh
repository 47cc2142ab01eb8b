#!/bin/sh
# Runs HAProxy, and has it reload when its certificates are rotated. Open streams go on, until hard-stop-after.
set -u
config=$1 tls=$2

fingerprint() { cat "$tls"/* 2>/dev/null | cksum; }

(
  seen=$(fingerprint)
  while sleep 2 && kill -0 $$ 2>/dev/null; do
    now=$(fingerprint)
    if [ "$now" != "$seen" ] && haproxy -c -q -f "$config"; then
      kill -USR2 $$
      seen=$now
    fi
  done
) &
exec haproxy -W -db -f "$config"
