# shell: env -u LC_ALL -u LC_CTYPE LANG=C "$@"
# Python changes LC_CTYPE for its children in this locale.
env | grep -E '^(LC_|LANG)' | sort
printf 'caf\303\251' | wc -m
