#!/bin/sh
# Runs HAProxy, and has it reload when its certificates are rotated. Open streams go on, until hard-stop-after.
set -u
config=$1 tls=$2

fingerprint() { cat "$tls"/* 2>/dev/null | cksum; }

# A kernel without IPv6 would refuse the address that binds both.
if [ -e /proc/net/if_inet6 ]; then export ANY_ADDRESS=::; else export ANY_ADDRESS='*'; fi

# This shell stays process 1. Were HAProxy that, it would wait for the watcher too, and never exit by itself.
seen=$(fingerprint)
haproxy -W -db -f "$config" &
master=$!
trap 'kill -USR1 $master' USR1
trap 'kill -TERM $master' TERM INT

while kill -0 $master 2>/dev/null; do
  sleep 1 &
  wait $!
  now=$(fingerprint)
  if [ "$now" != "$seen" ] && haproxy -c -q -f "$config"; then
    kill -USR2 $master
    seen=$now
  fi
done
wait $master
