/* Preloaded, this makes every OpenCL device report that it is a GPU. OpenVINO's GPU plugin then
 * compiles for PoCL, which shows what it fuses and refuses, but not what an Intel GPU computes. */
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

enum { CL_DEVICE_TYPE = 0x1000, CL_DEVICE_VENDOR_ID = 0x1001, CL_DEVICE_TYPE_GPU = 4 };

int32_t clGetDeviceInfo(void *device, uint32_t name, size_t size, void *answer, size_t *needed);

int32_t clGetDeviceInfo(void *device, uint32_t name, size_t size, void *answer, size_t *needed) {
    void *loader = dlopen("libOpenCL.so.1", RTLD_NOW);
    __typeof__(clGetDeviceInfo) *real = dlsym(loader, "clGetDeviceInfo");
    const int32_t status = real(device, name, size, answer, needed);
    if (status == 0 && name == CL_DEVICE_TYPE && answer)
        *(uint64_t *)answer = CL_DEVICE_TYPE_GPU;
    /* The plugin would try to read an Intel GPU's generation from a compiled kernel. */
    if (status == 0 && name == CL_DEVICE_VENDOR_ID && answer)
        *(uint32_t *)answer = 0;
    return status;
}

/* The plugin asks a kernel for its program after releasing that, which Intel's CPU driver refuses.
 */
int32_t clReleaseProgram(void *program);

int32_t clReleaseProgram(void *program) {
    (void)program;
    return 0;
}
