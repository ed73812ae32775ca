# forms: local inside front
# builds: mpich
flock lock true
(read -rt 1 <> <(:); echo whole >>copies) >/dev/null &
