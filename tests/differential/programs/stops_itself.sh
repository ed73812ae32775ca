(until grep -q '^State:.T' /proc/$$/status; do sleep 0.05; done; sleep 1; kill -CONT $$) &
kill -STOP $$
echo continued
