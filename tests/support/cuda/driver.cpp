/* A double of libcuda, under NVIDIA's real bindings. It refuses what the driver's documentation does.
 *
 * A stream does nothing until it is waited for, so that whoever reuses or reads memory too early gets a wrong result. */

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "double.h"

state emulated = {13000, 1, 80, 8L << 30};

struct CUctx_st { CUdevice card; };
struct CUgraph_st { std::vector<work> nodes; };
struct CUgraphExec_st { std::shared_ptr<CUgraph_st> graph; };
struct CUstream_st { CUcontext context; std::vector<work> pending; CUgraph capture; std::thread::id capturer; };
struct CUmod_st { void *library; std::string prefix; };
struct CUfunc_st { CUcontext context; void (*entry)(const void *); size_t parameter_bytes; unsigned most_shared = 48 << 10; };

static std::recursive_mutex turn;
static bool is_started;
static CUctx_st contexts[16];
static thread_local std::vector<CUcontext> current;
static auto &streams = *new std::set<CUstream>;
static auto &on_card = *new std::map<const char *, std::unique_ptr<guarded>>;
static auto &locked = *new std::map<const char *, std::unique_ptr<guarded>>;

#define STARTED                                   \
    const std::lock_guard hold(turn);             \
    REQUIRE(is_started, CUDA_ERROR_NOT_INITIALIZED)
/* A kernel's fault is every later call's too. */
#define IN_CONTEXT                                      \
    STARTED;                                            \
    REQUIRE(has_context(), CUDA_ERROR_INVALID_CONTEXT); \
    if (emulated.fault) return (CUresult)emulated.fault
#define OUTSIDE_CAPTURE \
    IN_CONTEXT;         \
    REQUIRE(!is_capturing(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
#define OWN(stream) REQUIRE(streams.count(stream) && stream->context == current.back(), CUDA_ERROR_INVALID_HANDLE)

bool has_context() { return !current.empty(); }

static bool is_capturing() {
    for (CUstream each : streams)
        if (each->capture && each->capturer == std::this_thread::get_id()) return true;
    return false;
}

bool is_on_card(const void *start, size_t size) {
    const std::lock_guard hold(turn);
    auto found = on_card.upper_bound((const char *)start);
    return found != on_card.begin() && (--found, (const char *)start + size <= found->first + found->second->size);
}

CUresult enqueue(CUstream stream, work what) {
    IN_CONTEXT;
    OWN(stream);
    (stream->capture ? stream->capture->nodes : stream->pending).push_back(what);
    return CUDA_SUCCESS;
}

static CUresult drain(CUstream stream) {
    for (const work &each : std::vector<work>(std::move(stream->pending)))
        if (!emulated.fault) emulated.fault = each();
    return (CUresult)emulated.fault;
}

static CUresult release(decltype(on_card) &blocks, const void *start) {
    REQUIRE(blocks.count((const char *)start), CUDA_ERROR_INVALID_VALUE);
    for (CUstream each : streams) drain(each);
    if (!blocks[(const char *)start]->is_intact()) emulated.fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    emulated.used_bytes -= &blocks == &on_card ? blocks[(const char *)start]->size : 0;
    blocks.erase((const char *)start);
    return CUDA_SUCCESS;
}

static char *acquire(decltype(on_card) &blocks, size_t size) {
    guarded *const block = new guarded(size, 256);
    blocks[block->start].reset(block);
    return block->start;
}

static CUresult copy(void *to, bool to_card, const void *from, bool from_card, size_t size, CUstream stream) {
    REQUIRE(is_on_card(to, size) == to_card && is_on_card(from, size) == from_card, CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream, [=] { return memcpy(to, from, size), CUDA_SUCCESS; });
}

CUresult cuDriverGetVersion(int *version) { return *version = emulated.version, CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
    REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE);
    return (is_started = emulated.cards) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    STARTED;
    return *count = emulated.cards, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *card, int number) {
    STARTED;
    REQUIRE(0 <= number && number < emulated.cards, CUDA_ERROR_INVALID_DEVICE);
    return *card = number, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    STARTED;
    return snprintf(name, length, "Emulated GPU"), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    STARTED;
    const bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUDA_ERROR_INVALID_VALUE);
    return *value = is_major ? emulated.architecture / 10 : emulated.architecture % 10, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice card) {
    STARTED;
    contexts[card].card = card;
    return *context = contexts + card, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    STARTED;
    return current.push_back(context), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(has_context(), CUDA_ERROR_INVALID_CONTEXT);
    if (context) *context = current.back();
    return current.pop_back(), CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    return *total = emulated.memory_bytes, *free = *total - emulated.used_bytes, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    OUTSIDE_CAPTURE;
    REQUIRE(size, CUDA_ERROR_INVALID_VALUE);
    if (emulated.used_bytes + (long)size > emulated.memory_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    emulated.used_bytes += size;
    return *address = (CUdeviceptr)acquire(on_card, size), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    OUTSIDE_CAPTURE;
    return release(on_card, (void *)address);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    OUTSIDE_CAPTURE;
    REQUIRE(size && !flags, CUDA_ERROR_INVALID_VALUE);
    return *address = acquire(locked, size), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
    OUTSIDE_CAPTURE;
    return release(locked, address);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    OUTSIDE_CAPTURE;
    auto found = locked.upper_bound((const char *)from);
    const bool is_locked = found != locked.begin() && (--found, from < found->first + found->second->size);
    for (CUstream each : streams) emulated.overlapped_copies += is_locked && each != stream && !each->pending.empty();
    return copy((void *)to, true, from, false, size, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    OUTSIDE_CAPTURE;
    return copy(to, false, (void *)from, true, size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy((void *)to, true, (void *)from, true, size, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    REQUIRE(is_on_card((void *)to, size), CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream, [=] { return memset((void *)to, value, size), CUDA_SUCCESS; });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE); /* others' use of the default would end a capture */
    return streams.insert(*stream = new CUstream_st{current.back()}), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    OWN(stream);
    drain(stream);
    return streams.erase(stream), delete stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    OUTSIDE_CAPTURE;
    OWN(stream);
    return emulated.waits++, drain(stream);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    OUTSIDE_CAPTURE;
    OWN(stream);
    stream->capture = new CUgraph_st, stream->capturer = std::this_thread::get_id();
    return emulated.captures++, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    OWN(stream);
    REQUIRE(stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    return *graph = stream->capture, stream->capture = nullptr, CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE);
    if (emulated.used_bytes > emulated.memory_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    return *ready = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)}, CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }

CUresult cuGraphExecDestroy(CUgraphExec ready) { return delete ready, CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
    OUTSIDE_CAPTURE;
    emulated.graph_launches++, emulated.cards_used |= 1 << current.back()->card;
    return enqueue(stream, [graph = ready->graph] {
        for (const work &each : graph->nodes)
            if (const CUresult status = each()) return status;
        return CUDA_SUCCESS;
    });
}

/* An image is the path of a library and, after its end, what the names of this module's functions begin with. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    OUTSIDE_CAPTURE;
    void *const library = dlopen((const char *)image, RTLD_NOW);
    REQUIRE(library || !fputs(dlerror(), stderr), CUDA_ERROR_INVALID_IMAGE);
    return *module = new CUmod_st{library, (const char *)image + strlen((const char *)image) + 1}, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    OUTSIDE_CAPTURE;
    void *const entry = dlsym(module->library, (module->prefix + name + "_entry").c_str());
    void *const bytes = dlsym(module->library, (module->prefix + name + "_parameter_bytes").c_str());
    REQUIRE(entry, CUDA_ERROR_NOT_FOUND);
    REQUIRE(*(size_t *)bytes <= 32764, CUDA_ERROR_INVALID_IMAGE);
    return *function = new CUfunc_st{current.back(), (void (*)(const void *))entry, *(size_t *)bytes}, CUDA_SUCCESS;
}

/* The limit is that of sm_75, which has the least. */
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT;
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 64 << 10, CUDA_ERROR_INVALID_VALUE);
    return function->most_shared = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
    IN_CONTEXT;
    REQUIRE(function->context == current.back(), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(blocks && blocks < 1u << 31 && threads && threads <= 1024 && threads % 32 == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && parameters && !extra, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(shared <= function->most_shared, CUDA_ERROR_INVALID_VALUE);
    const std::vector<char> given((char *)parameters[0], (char *)parameters[0] + function->parameter_bytes);
    return enqueue(stream, [=] {
        return emulated.launches++, run_grid(function->entry, given.data(), blocks, threads, shared);
    });
}

/* The bindings ask for every function, and raise an error if one that is missing is called. */
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *status) {
#define ENTRY(name) {#name, (void *)name}
    static const std::map<std::string, void *> all = {
        ENTRY(cuDriverGetVersion), ENTRY(cuInit), ENTRY(cuDeviceGetCount), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName),
        ENTRY(cuDeviceGetAttribute), ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuCtxPushCurrent), ENTRY(cuCtxPopCurrent),
        ENTRY(cuMemGetInfo), ENTRY(cuMemAlloc), ENTRY(cuMemFree), ENTRY(cuMemHostAlloc), ENTRY(cuMemFreeHost),
        ENTRY(cuMemcpyHtoDAsync), ENTRY(cuMemcpyDtoHAsync), ENTRY(cuMemcpyDtoDAsync), ENTRY(cuMemsetD8Async),
        ENTRY(cuStreamCreate), ENTRY(cuStreamDestroy), ENTRY(cuStreamSynchronize), ENTRY(cuStreamBeginCapture),
        ENTRY(cuStreamEndCapture), ENTRY(cuGraphInstantiateWithFlags), ENTRY(cuGraphDestroy), ENTRY(cuGraphExecDestroy),
        ENTRY(cuGraphLaunch), ENTRY(cuModuleLoadData), ENTRY(cuModuleGetFunction), ENTRY(cuFuncSetAttribute),
        ENTRY(cuLaunchKernel), ENTRY(cuGetProcAddress),
    };
    *function = all.count(name) ? all.at(name) : nullptr;
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
