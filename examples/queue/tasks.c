/* Six tasks from one program: cmde cc examples/queue/tasks.c -o tasks && ./tasks */
#include <cmde.h>
#include <stdio.h>
#include <stdlib.h>

static int throw_darts(const cmde_task *task, void *darts) {
    long count = *(long *)darts, hits = 0;
    srand48(task->seed);
    for (long dart = 0; dart < count; dart++) {
        double x = drand48(), y = drand48();
        hits += x * x + y * y < 1;
    }
    printf("task %zu: pi is about %.4f\n", task->index, 4.0 * hits / count);
    return 0;
}

int main(void) {
    long darts = 1000000;
    cmde_task_options options = {.tasks_per_group = 2, .groups_at_once = 2};
    return cmde_run_tasks(6, NULL, throw_darts, &darts, &options);
}
