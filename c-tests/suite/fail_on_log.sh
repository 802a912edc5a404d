#!/bin/sh
# Usage: fail_on_log.sh LOG COMMAND...
# Oclgrind reports a bad access only in its log, so a command that leaves anything there has failed.
log=$1
shift
rm -f "$log"
"$@" || status=$?
if [ -s "$log" ]; then
  head -n 60 "$log"
  exit 1
fi
exit "${status:-0}"
