"""Stand-ins for NVIDIA's driver and for NCCL's all-reduce. Their GPUs' memory is the host's."""

from tests.support.native import compile_library

_DRIVER = """
typedef unsigned long size;
static float memory[2][64];
static long current = -1;
static void copy(char *to, const char *from, size count) { while (count--) *to++ = *from++; }

int cuInit(unsigned flags) { return INIT_STATUS; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_STAND_IN"; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "ERROR_TEXT"; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return index < 2 ? 0 : 101; }
int cuDeviceGetName(char *name, int length, int device) { copy(name, "Stand-in", 9); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 8 : which == 76 ? 6 : -1;
    return 0;
}
/* Handles do not fit in 32 bits, so one that is passed as an int is noticed. */
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = 1L << 40 | device; return 0; }
int cuCtxSetCurrent(long context) { current = context ^ 1L << 40; return current < 2 ? 0 : 201; }
int cuCtxSynchronize(void) { return current < 0 ? 201 : 0; }
int cuMemGetInfo_v2(size *free, size *total) { *free = FREE_MEMORY; *total = 8L << 30; return 0; }
int cuMemAlloc_v2(float **place, size count) { *place = memory[current]; return 0; }
int cuMemcpyHtoD_v2(char *to, char *from, size count) { copy(to, from, count); return 0; }
int cuMemcpyDtoH_v2(char *to, char *from, size count) { copy(to, from, count); return 0; }
"""

_NCCL = """
static float *buffers[2];
static unsigned long length;

const char *ncclGetErrorString(int status) { return "invalid argument"; }
int ncclCommInitAll(long *handles, int count, int *devices) {
    for (int rank = 0; rank < count; rank++) handles[rank] = 1L << 40 | rank;
    return count == 2 && !devices ? 0 : 4;
}
int ncclGroupStart(void) { return 0; }
int ncclAllReduce(float *in, float *out, unsigned long count, int type, int op, long handle) {
    if (type != 7 || op != 0 || handle >> 40 != 1 || in != out) return 4;
    buffers[handle & 1] = out;
    length = count;
    return 0;
}
int ncclGroupEnd(void) {
    for (unsigned long i = 0; i < length; i++) buffers[0][i] = buffers[1][i] += buffers[0][i];
    return 0;
}
"""


def write_driver(folder, status=0, error_text="", free=8 << 30):
    """A libcuda.so.1 with two GPUs of capability 8.6, whose `cuInit` returns `status`."""
    source = _DRIVER.replace("INIT_STATUS", str(status)).replace("ERROR_TEXT", error_text)
    return compile_library(folder / "libcuda.so.1", source.replace("FREE_MEMORY", f"{free}L"))


def write_nccl(folder):
    return compile_library(folder / "libnccl.so.2", _NCCL)
