#!/bin/bash
# A job for tests: job.sh NAME [hold] [mib=N] [util=N] [on=UUID] [sleep=S] [exit=N]
# It notes its start, its end and its environment in $EVENTS. `hold` waits for Lab.release.
name=$1 hold= mib= util=0 on=${GPUSLOTS_UUIDS%%,*} sleep= exit=0
for word in "${@:2}"; do
    if [ "$word" = hold ]; then hold=1; else declare "$word"; fi
done
started=$EPOCHREALTIME
[ -z "$mib" ] || echo "$on $$ $mib C $util" > "$STANDIN/procs/$$"
env -0 > "$EVENTS/$$-$started.env"
echo "start $name $$ $started" >> "$EVENTS/log"
[ -z "$sleep" ] || sleep "$sleep"
while [ -n "$hold" ] && [ ! -e "$EVENTS/go.$name" ] && [ ! -e "$EVENTS/go" ]; do sleep 0.05; done
echo "end $name $$ $EPOCHREALTIME" >> "$EVENTS/log"
exit "$exit"
