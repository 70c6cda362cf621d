#!/bin/bash
# A job for tests: job.sh NAME [hold] [mib=N] [util=N] [on=UUID] [sleep=S] [work=MS contention=N] [exit=N]
# It notes its start, its end and its environment in $EVENTS. `hold` waits for Lab.release.
# `work` takes so long alone, and `contention` times as long again for each neighbour that works too.

# Without a trap, bash drops an INT that comes just as a `sleep` ends. Real programs don't.
trap 'trap - INT; kill -INT $$' INT

name=$1 hold= mib= util=0 on=${GPUSLOTS_UUIDS%%,*} sleep= work= contention=0 exit=0
for word in "${@:2}"; do
    if [ "$word" = hold ]; then hold=1; else declare "$word"; fi
done
started=$EPOCHREALTIME
[ -z "$mib" ] || echo "$on $$ $mib C $util" > "$STANDIN/procs/$$"
env -0 > "$EVENTS/$$-$started.env"
echo "start $name $$ $started" >> "$EVENTS/log"
[ -z "$sleep" ] || sleep "$sleep"
if [ -n "$work" ]; then
    on=${on:-alone$$}
    : > "$EVENTS/works.$on.$$"
    left=$((work * 1000)) before=${EPOCHREALTIME/[.,]/}
    while ((left > 0)); do
        sleep 0.02
        crowd=("$EVENTS/works.$on".*) now=${EPOCHREALTIME/[.,]/}
        ((left -= (now - before) / (1 + contention * (${#crowd[@]} - 1)), before = now))
    done
    rm "$EVENTS/works.$on.$$"
fi
while [ -n "$hold" ] && [ ! -e "$EVENTS/go.$name" ] && [ ! -e "$EVENTS/go" ]; do sleep 0.05; done
echo "end $name $$ $EPOCHREALTIME" >> "$EVENTS/log"
exit "$exit"
