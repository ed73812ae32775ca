# shell: printf 'all:\n\t+@%s\n' "${*@Q}" >Makefile; make -s -j3; rm Makefile
# builds: mpich
# forms: local front
# The ranks share make's tokens, by descriptors that they inherit.
printf 'all: a b\na b:\n\t@echo $@\n' | make -s -f -
