// flags: --stall-timeout auto --log-dir state/logs --progress-pattern step
// Prints steadily, in bytes that are no text, and then works for a while in silence.
#include <stdio.h>
#include <unistd.h>

int main(void) {
    for (int step = 0; step < 10; step++) {
        printf("step %d \xff\r\n", step);
        fflush(stdout);
        usleep(200000);
    }
    sleep(3);
    return 0;
}
