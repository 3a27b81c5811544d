/* Asks the processor which builds of fast/kernels.c it can run. */
#include "backend/cpu/kernels.h"

extern const cpu_kernels avx512_vnni_kernels, avx_vnni_kernels, avx2_kernels, i8mm_kernels,
    dotprod_kernels, baseline_kernels;

#if defined(__x86_64__)
#include <cpuid.h>

/* Not every compiler's __builtin_cpu_supports() knows these two. */
static bool has_f16c(void)
{
    unsigned r[4];
    return __get_cpuid(1, &r[0], &r[1], &r[2], &r[3]) && (r[2] & bit_F16C);
}

#ifdef RORQUAL_HAVE_AVX_VNNI
static bool has_avx_vnni(void)
{
    unsigned r[4];
    return __get_cpuid_count(7, 0, &r[0], &r[1], &r[2], &r[3]) && r[0] >= 1 &&
           __get_cpuid_count(7, 1, &r[0], &r[1], &r[2], &r[3]) && (r[0] & 1U << 4);
}
#endif

static int list_extensions(const cpu_kernels **sets)
{
    int n = 0;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c())
        return n;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("gfni"))
        sets[n++] = &avx512_vnni_kernels;
#ifdef RORQUAL_HAVE_AVX_VNNI
    if (has_avx_vnni())
        sets[n++] = &avx_vnni_kernels;
#endif
    sets[n++] = &avx2_kernels;
    return n;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int list_extensions(const cpu_kernels **sets)
{
    int n = 0;
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP))
        return n;
#if defined(RORQUAL_HAVE_I8MM) && defined(HWCAP2_I8MM)
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM)
        sets[n++] = &i8mm_kernels;
#endif
    sets[n++] = &dotprod_kernels;
    return n;
}

#else
/* Every Apple chip has the dot product, so there it is part of the baseline. */
static int list_extensions(const cpu_kernels **sets)
{
    (void)sets;
    return 0;
}
#endif

int cpu_fast_kernels(const cpu_kernels *sets[MAX_KERNEL_SETS])
{
    int n = list_extensions(sets);
    sets[n] = &baseline_kernels;
    return n + 1;
}
