/* Reads "slope offset" from input.txt, and writes slope * x + offset at x = 1, 2, 3 to output.txt.
 * An argument is a seed for noise. A slope below -1 fails. A slope above 100 starts a child, writes both
 * process ids to the file named by PID_FILE, and hangs. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    double slope, offset;
    FILE *file = fopen("input.txt", "r");
    if (!file || fscanf(file, "%lf %lf", &slope, &offset) != 2) return 2;
    if (slope < -1) {
        for (int line = 0; line < 1000; line++) fprintf(stderr, "iteration %d\n", line);
        fprintf(stderr, "the mesh is tangled\n");
        return 3;
    }
    if (slope > 100) {
        fprintf(stderr, "still iterating\n");
        pid_t child = fork();
        if (child) {
            file = fopen(getenv("PID_FILE"), "w");
            fprintf(file, "%d %d\n", getpid(), child);
            fclose(file);
        }
        sleep(600);
    }
    if (argc > 1) srand(atoi(argv[1]));
    file = fopen("output.txt", "w");
    for (int x = 1; x <= 3; x++)
        fprintf(file, "%.17g\n", slope * x + offset + (argc > 1 ? (double)rand() / RAND_MAX : 0));
    return fclose(file);
}
