// Two lists of closures. With an argument, the second is another on an executor, or has a task that fails.
#include <cmde.h>

#include <cstdlib>
#include <stdexcept>

int main(int argc, char **argv) {
    std::string twist = argc > 1 ? argv[1] : "";
    bool is_task = std::getenv("CMDE_TASK_ID") != nullptr;
    cmde::tasks first, second;
    first.add("alone", [](const cmde_task &task) { std::printf("%s\n", task.label); });
    if (first.run() != 0) return 9;
    for (int number = 0; number < 3 + (is_task && twist == "longer"); number++) {
        second.add(std::to_string(number + (is_task && twist == "renamed")), [=](const cmde_task &) {
            if (twist == "throws" && number == 1) throw std::runtime_error("thrown");
            std::printf("%d in group %s on %s\n", number, std::getenv("CMDE_TASK_ID"), std::getenv("OMP_NUM_THREADS"));
        });
    }
    cmde_task_options options = {};
    options.cores_per_task = 2;
    options.tasks_per_group = 2;
    int status = second.run(options);
    std::printf("after\n");
    return status;
}
