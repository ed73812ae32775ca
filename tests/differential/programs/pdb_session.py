# shell: printf 'p answer\nnext\np answer\ncontinue\n' | "$@"
# ranks: 1
answer = 41
breakpoint()
answer += 1
print(answer)
