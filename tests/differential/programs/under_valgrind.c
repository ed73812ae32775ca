// run: valgrind -q --tool=none --error-exitcode=1 ./task
// builds: mpich
// forms: local
#include <stdio.h>
#include <unistd.h>

int main(void) {
    sleep(1);
    puts("clean");
}
