# forms: local inside front
coproc python -u -c 'import sys; [print(2 * int(n)) for n in sys.stdin]; sys.stderr.write("end\n")'
echo 21 >&"${COPROC[1]}"
read -r answer <&"${COPROC[0]}"
echo "$answer"
