/* The device and what it makes: buffers, libraries, pipelines and residency sets. */
#include "mock_objects.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE_BYTES = 16384, MTLDataTypeHalf = 16, MTLDataTypeBool = 53 };

obj MTLCreateSystemDefaultDevice(void)
{
    return mock_make("MTLDevice", 0);
}

obj METHOD(device_name)
{
    return mock_text("NSString", "emulated GPU");
}

bool METHOD(supports_family, int64_t family)
{
    return (family == MTLGPUFamilyApple7 && !mock_metal.settings.intel) ||
           (family == MTLGPUFamilyMetal3 && mock_metal.settings.macos >= 13);
}

uint64_t METHOD(max_buffer_length)
{
    return (uint64_t)mock_metal.settings.max_buffer_mib * MIB;
}

uint64_t METHOD(working_set)
{
    return (uint64_t)mock_metal.settings.working_set_mib * MIB;
}

static obj make_buffer(void *pages, uint64_t length, uint64_t options)
{
    RULE(options == MTLResourceStorageModeShared, "only shared buffers are mocked");
    RULE(length, "a buffer is empty");
    if (length > mock_max_buffer_length(NULL, NULL))
        return NULL;
    /* A large one takes memory only where it is used, which the sanitizer's allocator would not. */
    bool is_mapped = !pages && length > 64 * MIB;
    obj o = mock_make("MTLBuffer", pages || is_mapped ? 0 : length);
    o->buffer.data = pages ? pages : o->payload;
    if (is_mapped)
        o->buffer.data = mmap(NULL, length, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    RULE(o->buffer.data != MAP_FAILED, "out of memory");
    o->buffer.is_mapped = is_mapped;
    o->buffer.length = length;
    o->buffer.is_view = pages;
    return o;
}

obj METHOD(new_buffer, uint64_t length, uint64_t options)
{
    mock_metal.counts.buffers++;
    return make_buffer(NULL, length, options);
}

obj METHOD(new_view, void *pages, uint64_t length, uint64_t options, void *deallocator)
{
    RULE(pages && !deallocator, "a view has no memory, or has a deallocator");
    RULE((uintptr_t)pages % PAGE_BYTES == 0 && length % PAGE_BYTES == 0,
         "a view is not made of whole 16 KiB pages");
    mock_metal.counts.views++;
    return make_buffer(pages, length, options);
}

void *METHOD(contents)
{
    return self->buffer.data;
}

void METHOD(set_language, uint64_t version)
{
    self->has_language = version == MTLLanguageVersion3_0;
}

void METHOD(set_math_mode, int64_t mode)
{
    RULE(mode == MTLMathModeSafe, "only safe math is emulated");
}

void METHOD(set_fast_math, bool is_fast)
{
    RULE(!is_fast, "only safe math is emulated");
}

static bool file_holds(const char *path, const char *text)
{
    FILE *file = fopen(path, "r");
    if (!file)
        return false;
    int c = getc(file);
    for (; *text && c == (unsigned char)*text; text++)
        c = getc(file);
    fclose(file);
    return c == EOF && !*text;
}

/* Libraries stay open, so that a sanitizer can name their lines at exit. */
static void *open_compiled(const char *source)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/*.metal", mock_metal.kernel_folder);
    glob_t found = {0};
    void *library = NULL;
    size_t n_found = glob(path, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    for (size_t i = 0; !library && i < n_found; i++) {
        const char *name = found.gl_pathv[i];
        int stem_length = (int)(strlen(name) - strlen(".metal"));
        snprintf(path, sizeof path, "%.*s.counted.so", stem_length, name);
        if (!mock_metal.settings.count_loads || access(path, R_OK) != 0)
            snprintf(path, sizeof path, "%.*s.so", stem_length, name);
        if (file_holds(name, source)) {
            library = dlopen(path, RTLD_NOW);
            RULE(library, dlerror());
        }
    }
    globfree(&found);
    return library;
}

obj METHOD(new_library, obj source, obj options, obj *failure)
{
    RULE(mock_as(options, "MTLCompileOptions")->has_language, "the language version is not 3.0");
    if (mock_metal.settings.fail_compile) {
        *failure = mock_text("NSError", "program_source:3:1: warning: something harmless\n"
                                        "program_source:7:5: error: a planted compile error\n");
        return NULL;
    }
    void *library = open_compiled(mock_as(source, "NSString")->payload);
    if (!library) {
        *failure = mock_text("NSError", "error: the emulator's build has no library of this text; "
                                        "run make metal-emulated again");
        return NULL;
    }
    obj o = mock_make("MTLLibrary", 0);
    o->library = library;
    return o;
}

void METHOD(set_constant, const void *value, uint64_t type, uint64_t index)
{
    RULE(index < EMU_CONSTANTS, "too many function constants");
    emu_constant_value *constant = &((emu_kernel *)self->payload)->constants[index];
    *constant = (emu_constant_value){.type = (int)type};
    memcpy(&constant->bits, value, type == MTLDataTypeBool ? 1 : type == MTLDataTypeHalf ? 2 : 4);
}

obj METHOD(new_function, obj name, obj constants, obj *failure)
{
    emu_kernel kernel = *(emu_kernel *)mock_as(constants, "MTLFunctionConstantValues")->payload;
    char symbol[sizeof kernel.name + 16];
    snprintf(kernel.name, sizeof kernel.name, "%s", (char *)mock_as(name, "NSString")->payload);
    snprintf(symbol, sizeof symbol, "emu_kernel_%s", kernel.name);
    kernel.entry = (void (*)(void))dlsym(self->library, symbol);
    if (!kernel.entry) {
        *failure = mock_text("NSError", "the function was not found in the library");
        return NULL;
    }
    obj o = mock_make("MTLFunction", sizeof kernel);
    *(emu_kernel *)o->payload = kernel;
    return o;
}

obj METHOD(new_pipeline, obj function, obj *failure)
{
    (void)failure;
    mock_metal.counts.pipelines++;
    obj o = mock_make("MTLComputePipelineState", sizeof(emu_kernel));
    *(emu_kernel *)o->payload = *(emu_kernel *)mock_as(function, "MTLFunction")->payload;
    return o;
}

uint64_t METHOD(max_threads)
{
    return (uint64_t)mock_metal.settings.max_threads;
}

uint64_t METHOD(simd_width)
{
    return 32;
}

obj METHOD(new_residency_set, obj descriptor, obj *failure)
{
    (void)failure;
    mock_as(descriptor, "MTLResidencySetDescriptor");
    return mock_make("MTLResidencySet", 0);
}

void METHOD(residency_add, obj buffer)
{
    RULE(!self->residency.is_resident, "a residency set changes while it is in use");
    self->residency.size_bytes += (long)mock_as(buffer, "MTLBuffer")->buffer.length;
    self->residency.is_committed = false;
}

void METHOD(residency_commit)
{
    self->residency.is_committed = true;
}

void METHOD(residency_request)
{
    RULE(self->residency.is_committed, "a residency set is requested before it is committed");
    RULE((uint64_t)self->residency.size_bytes <= mock_working_set(NULL, NULL),
         "more than the working set is wired");
    mock_metal.counts.resident_bytes +=
        self->residency.is_resident ? 0 : self->residency.size_bytes;
    self->residency.is_resident = true;
}

void METHOD(residency_end)
{
    mock_metal.counts.resident_bytes -=
        self->residency.is_resident ? self->residency.size_bytes : 0;
    self->residency.is_resident = false;
}
