/* Preloaded, this presents PoCL to OpenVINO as a GPU with f16 and Intel's subgroups, so that the
 * GPU plugin transforms a model and picks kernels as it would for an Intel GPU without XMX. PoCL
 * could not build those kernels, so each is replaced by an empty one: a model compiles, but cannot
 * run. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_SINGLE_FP_CONFIG = 0x101b,
    CL_DEVICE_HALF_FP_CONFIG = 0x1033,
    CL_DEVICE_EXTENSIONS = 0x1030,
    CL_DEVICE_TYPE_GPU = 4
};

#define REAL(function)                                                                             \
    ((__typeof__(function) *)dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #function))

int32_t clGetDeviceInfo(void *device, uint32_t name, size_t size, void *answer, size_t *needed);
void *clCreateProgramWithSource(void *context, uint32_t count, const char **sources,
                                const size_t *sizes, int32_t *status);
int32_t clSetKernelArg(void *kernel, uint32_t index, size_t size, const void *argument);

int32_t clGetDeviceInfo(void *device, uint32_t name, size_t size, void *answer, size_t *needed) {
    static const char extensions[] = "cl_khr_fp16 cl_khr_subgroups cl_intel_subgroups "
                                     "cl_intel_subgroups_short cl_intel_subgroups_char";
    if (name == CL_DEVICE_EXTENSIONS) {
        if (needed)
            *needed = sizeof extensions;
        if (answer)
            snprintf(answer, size, "%s", extensions);
        return 0;
    }
    if (name == CL_DEVICE_HALF_FP_CONFIG)
        name = CL_DEVICE_SINGLE_FP_CONFIG;
    const int32_t status = REAL(clGetDeviceInfo)(device, name, size, answer, needed);
    if (status == 0 && name == CL_DEVICE_TYPE && answer)
        *(uint64_t *)answer = CL_DEVICE_TYPE_GPU;
    return status;
}

void *clCreateProgramWithSource(void *context, uint32_t count, const char **sources,
                                const size_t *sizes, int32_t *status) {
    static const char definition[] = "#define KERNEL(name) ";
    char *text;
    size_t size;
    FILE *empty = open_memstream(&text, &size);
    fputs("\n", empty);
    for (uint32_t i = 0; i < count; i++) {
        const char *end = sources[i] + (sizes && sizes[i] ? sizes[i] : strlen(sources[i]));
        for (const char *at = sources[i];
             (at = memmem(at, (size_t)(end - at), definition, strlen(definition)));) {
            at += strlen(definition);
            fprintf(empty, "%.*s() {}\n", (int)strcspn(at, "\n"), at);
        }
    }
    fclose(empty);
    void *program = REAL(clCreateProgramWithSource)(context, 1, (const char **)&text, NULL, status);
    free(text);
    return program;
}

int32_t clSetKernelArg(void *kernel, uint32_t index, size_t size, const void *argument) {
    (void)kernel, (void)index, (void)size, (void)argument;
    return 0;
}
