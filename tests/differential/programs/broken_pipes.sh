yes | head -n 1
echo "${PIPESTATUS[@]}"
python -c 'while True: print("y")' 2>/dev/null | head -n 1
echo "${PIPESTATUS[@]}"
