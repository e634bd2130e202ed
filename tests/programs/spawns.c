/* The first argument names a scene. The children are this program again.
 *   ring     two children, who wait for the file "meet" before MPI_Init. All then take steps, which rank 0
 *            prints, until the file "go" is there. Each child appends its steps to a file.
 *   checks   several programs, hints, grandchildren and refusals
 *   cycles   spawns one short-lived child after another, with a step for each, until the file "go" is there
 *   count N  spawns N children, and prints whether that was granted */
#include <limits.h>

#include "common.h"

static char *program;

static MPI_Comm spawn(MPI_Comm parents, int count, char *scene)
{
    MPI_Comm children;
    MPI_Comm_spawn(program, (char *[]){scene, NULL}, count, MPI_INFO_NULL, 0, parents, &children, MPI_ERRCODES_IGNORE);
    return children;
}

static int attribute(int key)
{
    int *value, is_set;
    MPI_Comm_get_attr(WORLD, key, &value, &is_set);
    CHECK(is_set);
    return *value;
}

static void ring(MPI_Comm parent)
{
    int is_child = parent != MPI_COMM_NULL, place, size;
    MPI_Comm both, across = is_child ? parent : spawn(WORLD, 2, "ring child");
    MPI_Intercomm_merge(across, is_child, &both);
    MPI_Comm_rank(both, &place);
    MPI_Comm_size(both, &size);
    CHECK(place == (is_child ? size - 2 + rank : rank));
    char name[32];
    sprintf(name, "child-%d", rank);
    for (long step = 0;; step++) {
        /* The tests never kill the last child alone, so it looks for the file. */
        long sums[2] = {step + place, place == size - 1 && signalled("go")};
        MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_LONG, MPI_SUM, both);
        CHECK(sums[0] == size * step + size * (size - 1) / 2);
        if (sums[1])
            break;
        FILE *file = is_child ? fopen(name, "a") : place == 0 ? stdout : NULL;
        CHECK(!file || fprintf(file, "step %ld\n", step) > 0);
        CHECK(!is_child || fclose(file) == 0);
        usleep(5000);
    }
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(&across);
    MPI_Comm_get_parent(&parent);
    CHECK(parent == MPI_COMM_NULL);
}

static void describe_self(MPI_Comm parent, const char *argument)
{
    char directory[PATH_MAX], text[64], *colour = getenv("COLOUR");
    CHECK(getcwd(directory, sizeof directory));
    int is_below = !strcmp(strrchr(directory, '/'), "/below");
    snprintf(text, sizeof text, "%d of %d, %d %s %d %s", rank, ranks, attribute(MPI_APPNUM), argument, is_below,
             colour ? colour : "-");
    MPI_Send(text, sizeof text, MPI_CHAR, 0, 0, parent);
}

static void checks(void)
{
    MPI_Comm children;
    MPI_Info hints;
    int codes[3] = {1, 1, 1}, class, size, root = ranks - 1;
    CHECK(attribute(MPI_APPNUM) == 0 && attribute(MPI_UNIVERSE_SIZE) == 9);
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "wdir", "below");
    MPI_Info_set(hints, "env", "COLOUR=red");
    char **arguments[] = {(char *[]){"describe", "a b", NULL}, (char *[]){"describe", "", NULL}};
    MPI_Comm_spawn_multiple(2, (char *[]){program, program}, arguments, (int[]){1, 2},
                            (MPI_Info[]){MPI_INFO_NULL, hints}, root, WORLD, &children, codes);
    MPI_Comm_remote_size(children, &size);
    CHECK(size == 3 && !codes[0] && !codes[1] && !codes[2]);
    const char *wanted[] = {"0 of 3, 0 a b 0 -", "1 of 3, 1  1 red", "2 of 3, 1  1 red"};
    for (int child = 0; rank == 0 && child < 3; child++) {
        char text[64];
        MPI_Recv(text, sizeof text, MPI_CHAR, child, 0, children, MPI_STATUS_IGNORE);
        CHECK(!strcmp(text, wanted[child]));
    }
    MPI_Comm_disconnect(&children);

    /* All parents spawn at once, and so do their children. */
    children = spawn(MPI_COMM_SELF, 1, "relay");
    MPI_Sendrecv(&rank, 1, MPI_INT, 0, 0, &size, 1, MPI_INT, 0, 0, children, MPI_STATUS_IGNORE);
    CHECK(size == rank + 2);

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Comm_spawn("./missing", MPI_ARGV_NULL, 2, MPI_INFO_NULL, root, WORLD, &children, codes), &class);
    CHECK(class == MPI_ERR_SPAWN && children == MPI_COMM_NULL && codes[0] && codes[1] && !codes[2]);
    MPI_Error_class(MPI_Comm_spawn(program, MPI_ARGV_NULL, 1 << 30, MPI_INFO_NULL, root, WORLD, &children,
                                   MPI_ERRCODES_IGNORE), &class);
    CHECK(class == MPI_ERR_SPAWN);
    MPI_Barrier(WORLD);
    if (rank == 0)
        puts("all checks passed");
}

static void add_one(MPI_Comm parent, int has_a_child)
{
    int value;
    MPI_Recv(&value, 1, MPI_INT, 0, 0, parent, MPI_STATUS_IGNORE);
    if (has_a_child)
        MPI_Sendrecv_replace(&value, 1, MPI_INT, 0, 0, 0, 0, spawn(WORLD, 1, "add"), MPI_STATUS_IGNORE);
    value++;
    MPI_Send(&value, 1, MPI_INT, 0, 0, parent);
}

/* The talk is heavy enough for each child to join its parent's group. */
static void talk(MPI_Comm other, int is_parent, int rounds)
{
    for (int round = 0, value = 0; round < rounds; round++) {
        MPI_Sendrecv_replace(&value, 1, MPI_INT, 0, 0, 0, 0, other, MPI_STATUS_IGNORE);
        CHECK(value++ == round);
    }
    MPI_Request request;
    if (is_parent)
        MPI_Issend(NULL, 0, MPI_INT, 0, 1, other, &request);
    else
        MPI_Irecv(NULL, 0, MPI_INT, 0, 1, other, &request);
    for (int is_done = 0; !is_done; usleep(100))
        MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    MPI_Comm_disconnect(&other);
}

/* Each child looks for the file, so that a replay of the parent need not. */
static void cycles(MPI_Comm parent, int rounds)
{
    int is_last = signalled("go");
    if (parent != MPI_COMM_NULL) {
        MPI_Send(&is_last, 1, MPI_INT, 0, 2, parent);
        MPI_Recv(&rounds, 1, MPI_INT, 0, 2, parent, MPI_STATUS_IGNORE);
        talk(parent, 0, rounds);
        return;
    }
    for (long step = is_last = 0; !is_last; step++) {
        MPI_Comm child = spawn(WORLD, 1, "cycles");
        MPI_Sendrecv(&rounds, 1, MPI_INT, 0, 2, &is_last, 1, MPI_INT, 0, 2, child, MPI_STATUS_IGNORE);
        talk(child, 1, rounds);
        printf("step %ld\n", step);
    }
}

int main(int argc, char **argv)
{
    const char *scene = argc > 1 ? argv[1] : "";
    program = argv[0];
    if (!strcmp(scene, "ring child"))
        await("meet");
    begin();
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    if (!strncmp(scene, "ring", 4))
        ring(parent);
    else if (!strcmp(scene, "cycles"))
        cycles(parent, argc > 2 ? atoi(argv[2]) : 0);
    else if (!strcmp(scene, "checks"))
        checks();
    else if (!strcmp(scene, "describe"))
        describe_self(parent, argv[2]);
    else if (!strcmp(scene, "relay") || !strcmp(scene, "add"))
        add_one(parent, !strcmp(scene, "relay"));
    else if (!strcmp(scene, "count")) {
        spawn(WORLD, atoi(argv[2]), "idle");
        if (rank == 0)
            printf("granted, in a universe of %d\n", attribute(MPI_UNIVERSE_SIZE));
    }
    return MPI_Finalize();
}
