/* A stand-in for Fabric Manager's client library, with the same functions and structures.
 *
 * Each call is one line to manager.py over the Unix socket, and gets one line back: the result,
 * and for a list, the partitions. Two results make the library itself misbehave.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { BAD_PARAMETER = -1, VERSION_MISMATCH = -6, NOT_CONNECTED = -9, CRASH = 100, HANG = 101 };

typedef struct { unsigned version; char address[256]; unsigned timeout, is_unix, type; } Connection;
typedef struct { unsigned module; char uuid[80], address[32]; unsigned links, most, rate; } Gpu;
typedef struct { unsigned id, is_active, count; Gpu gpus[16]; } Partition;
typedef struct { unsigned version, count, most; Partition partitions[64]; } List;

_Static_assert(sizeof(Connection) == 272 && sizeof(List) == 131852, "as in NVIDIA's header");

static int is_initialized;

static int ask(FILE *peer, const char *verb, unsigned argument) {
    int result;
    dprintf(fileno(peer), "%s %u\n", verb, argument);
    if (fscanf(peer, "%d", &result) != 1) return NOT_CONNECTED;
    if (result == CRASH) raise(SIGKILL);
    while (result == HANG) pause();
    return result;
}

int fmLibInit(void) {
    puts("a line of the library's own");
    fflush(stdout);
    is_initialized = 1;
    return 0;
}

int fmLibShutdown(void) { return 0; }

int fmConnect(Connection *connection, FILE **handle) {
    unsigned version = connection->version;
    if (version != 0x02000110 && version != 0x0100010c) return VERSION_MISMATCH;
    if (!is_initialized || !connection->is_unix) return BAD_PARAMETER;
    if (version == 0x02000110 && connection->type != 2) return BAD_PARAMETER;

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, connection->address, sizeof address.sun_path - 1);
    int peer = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(peer, (struct sockaddr *)&address, sizeof address)) return NOT_CONNECTED;
    *handle = fdopen(peer, "r");
    return ask(*handle, "connect", version >> 24);
}

int fmDisconnect(FILE *handle) { return fclose(handle); }

int fmGetSupportedFabricPartitions(FILE *handle, List *list) {
    if (list->version != 0x0102030c) return VERSION_MISMATCH;
    int result = ask(handle, "list", 0);
    if (result) return result;
    if (fscanf(handle, "%u", &list->count) != 1) return NOT_CONNECTED;
    for (Partition *each = list->partitions; each < list->partitions + list->count; each++) {
        if (fscanf(handle, "%u %u %u", &each->id, &each->is_active, &each->count) != 3) abort();
        for (Gpu *gpu = each->gpus; gpu < each->gpus + each->count; gpu++) {
            if (fscanf(handle, "%u %31s", &gpu->module, gpu->address) != 2) abort();
            if (!strcmp(gpu->address, "-")) gpu->address[0] = 0;
        }
    }
    return 0;
}

int fmActivateFabricPartition(FILE *handle, unsigned id) { return ask(handle, "activate", id); }

int fmDeactivateFabricPartition(FILE *handle, unsigned id) { return ask(handle, "deactivate", id); }
