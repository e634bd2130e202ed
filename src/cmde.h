/* Tasks from code. Build with `cmde cc` or `cmde c++`.
 *
 * Run by hand, the call submits the program itself as an array, waits, and prints the tasks' output in
 * their order. On an executor the program runs again from its top, and the call runs one group of tasks
 * and exits. So the program must build the same list each time, and what follows the call runs once. */
#ifndef CMDE_H
#define CMDE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    size_t index;
    const char *label;
    unsigned seed; /* From the job's seed and the index. Below 2^31. */
} cmde_task;

/* Zero is the default in each field: one core, one task, no limit. */
typedef struct {
    unsigned cores_per_task;
    unsigned tasks_per_group;
    unsigned groups_at_once;
    unsigned reserved[13];
} cmde_task_options;

/* The function returns 0 for success, and so does this call if all tasks did.
 * The labels and the options may be NULL. */
int cmde_run_tasks(size_t count, const char *const *labels, int (*function)(const cmde_task *, void *),
                   void *data, const cmde_task_options *options);

#ifdef __cplusplus
}

#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace cmde {

/* A task fails by throwing. */
class tasks {
public:
    void add(std::string label, std::function<void(const cmde_task &)> work) {
        labels_.push_back(std::move(label));
        work_.push_back(std::move(work));
    }

    int run(const cmde_task_options &options = cmde_task_options()) {
        std::vector<const char *> labels;
        for (const std::string &label : labels_) labels.push_back(label.c_str());
        return cmde_run_tasks(labels.size(), labels.data(), run_one, this, &options);
    }

private:
    static int run_one(const cmde_task *task, void *self) {
        try {
            static_cast<tasks *>(self)->work_[task->index](*task);
            return 0;
        } catch (const std::exception &error) {
            std::fprintf(stderr, "%s\n", error.what());
        } catch (...) {
        }
        return 1;
    }

    std::vector<std::string> labels_;
    std::vector<std::function<void(const cmde_task &)>> work_;
};

} /* namespace cmde */
#endif

#endif
