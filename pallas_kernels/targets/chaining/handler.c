// The handler of XLA's custom call for a chained launch. XLA calls it from any thread, and on every step whose buffers
// have moved, so it is not Python. It calls Python only for a kernel that it has not met.

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"
#include "xla/ffi/api/record_c_api.h"

enum { DIGEST_BYTES = 32, OPERAND_ALIGNMENT = 256, MAX_WORDS = 512 };
enum { NO_PREFERENCE = 0, CLUSTER_ATTRIBUTE = 4, DEPENDENT_ATTRIBUTE = 6 };  // The driver's.

// `_Loaded` in handler.py. Its parameters lie end to end in `words`.
typedef struct Kernel {
  const struct Kernel* next;
  uint8_t digest[DIGEST_BYTES];
  const char* name;
  const void* cubin;
  int64_t cubin_bytes;
  void* function;
  XLA_FFI_LaunchDims dims;
  uint32_t shared_bytes;
  int32_t parameters;
  const int32_t* parameter_bytes;
  const uint64_t* words;
  const int32_t* buffers;  // For each word, the buffer whose address is added to it, or -1.
} Kernel;

// The driver's CUlaunchAttribute, CUlaunchConfig and CUDA_KERNEL_NODE_PARAMS, so that no CUDA toolkit is needed.
typedef struct {
  uint64_t id;
  int32_t value[16];
} LaunchAttribute;

typedef struct {
  XLA_FFI_Dim3 grid, block;
  uint32_t shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
} LaunchConfig;

typedef struct {
  void* function;
  XLA_FFI_Dim3 grid, block;
  uint32_t shared_bytes;
  const void** parameters;
  void* unused[3];
} KernelNode;

// What an XLA_FFI_Command is in this jaxlib.
typedef struct {
  void *methods, *node;
} Command;

// Set by Python: `_DRIVER_CALLS`, and a function that publishes a kernel or else writes why not.
struct {
  int (*launch_kernel)(const LaunchConfig* config, void* function, const void** parameters, void** extra);
  int (*get_node)(void* node, KernelNode* launch);
  int (*set_node)(void* node, const KernelNode* launch);
  int (*set_cache_config)(void* function, int preference);
} driver;
void (*load_kernel)(const char* digest, const char* module, size_t module_bytes, char* problem, size_t problem_bytes);

static _Atomic(const Kernel*) known[256];
static const XLA_FFI_Api* xla;

// One thread at a time may call it.
void publish(Kernel* kernel) {
  kernel->next = known[kernel->digest[0]];
  known[kernel->digest[0]] = kernel;
}

static const Kernel* find(const char* digest) {
  const Kernel* kernel = known[(uint8_t)digest[0]];
  while (kernel && memcmp(kernel->digest, digest, DIGEST_BYTES)) kernel = kernel->next;
  return kernel;
}

static XLA_FFI_Error* fail(const XLA_FFI_CallFrame* frame, const char* message) {
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&error);
}

static const XLA_FFI_ByteSpan* string_attribute(const XLA_FFI_Attrs* attributes, const char* name) {
  for (int64_t i = 0; i < attributes->size; ++i) {
    const XLA_FFI_ByteSpan* own = attributes->names[i];
    bool is_named = own->len == strlen(name) && !memcmp(own->ptr, name, own->len);
    if (is_named && attributes->types[i] == XLA_FFI_AttrType_STRING) return attributes->attrs[i];
  }
  return NULL;
}

// Fills `words` and `parameters` for this call's buffers, which are the operands and then the results.
static XLA_FFI_Error* bind(const XLA_FFI_CallFrame* frame, const Kernel* kernel, uint64_t* words,
                           const void** parameters) {
  for (int32_t i = 0, word = 0; i < kernel->parameters; ++i) {
    parameters[i] = &words[word];
    for (int32_t end = word + (kernel->parameter_bytes[i] + 7) / 8; word < end; ++word) {
      int64_t at = kernel->buffers[word], operands = frame->args.size;
      words[word] = kernel->words[word];
      if (at < 0) continue;
      if (at >= operands + frame->rets.size) return fail(frame, "Gemel's kernel takes more buffers than it was given");
      const XLA_FFI_Buffer* buffer = at < operands ? frame->args.args[at] : frame->rets.rets[at - operands];
      if ((uintptr_t)buffer->data % OPERAND_ALIGNMENT)
        return fail(frame, "An array that Gemel's kernel was given is not aligned to 256 bytes");
      words[word] += (uintptr_t)buffer->data;
    }
  }
  return NULL;
}

static XLA_FFI_Error* execute(const XLA_FFI_CallFrame* frame, const Kernel* kernel, const void** parameters) {
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, frame->ctx};
  XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&stream);
  if (error) return error;

  const XLA_FFI_LaunchDims* dims = &kernel->dims;
  LaunchAttribute attributes[] = {
      {DEPENDENT_ATTRIBUTE, {true}},
      {CLUSTER_ATTRIBUTE, {dims->cluster.x, dims->cluster.y, dims->cluster.z}},
  };
  uint32_t count = dims->cluster.x ? 2 : 1;
  LaunchConfig config = {dims->grid, dims->block, kernel->shared_bytes, stream.stream, attributes, count};
  int status = driver.launch_kernel(&config, kernel->function, parameters, NULL);
  if (!status) return NULL;
  char message[256];
  snprintf(message, sizeof message, "Launching %s failed with CUDA error %d", kernel->name, status);
  return fail(frame, message);
}

// XLA asks for all the shared memory that there is if a kernel uses any. Loads in flight then have too little of L1.
static bool restore_l1(const Command* command, const void** parameters) {
  KernelNode launch;
  if (driver.get_node(command->node, &launch) || driver.set_cache_config(launch.function, NO_PREFERENCE)) return false;
  launch.parameters = parameters;
  return !driver.set_node(command->node, &launch);
}

static XLA_FFI_Error* record(const XLA_FFI_CallFrame* frame, const Kernel* kernel, const void** parameters) {
  XLA_FFI_InvokeContext_FindExtension_Args found = {
      XLA_FFI_InvokeContext_FindExtension_Args_STRUCT_SIZE, NULL, frame->ctx, XLA_FFI_Extension_Record};
  XLA_FFI_Error* error = frame->api->XLA_FFI_InvokeContext_FindExtension(&found);
  if (error || !found.extension) return error ? error : fail(frame, "XLA gave Gemel no command buffer to record into");
  const XLA_FFI_RecordFrame* graph = ((const XLA_FFI_Record_Extension*)found.extension)->record_frame;

  XLA_FFI_KernelArg values[MAX_WORDS];
  for (int32_t i = 0; i < kernel->parameters; ++i)
    values[i] = (XLA_FFI_KernelArg){parameters[i], kernel->parameter_bytes[i], XLA_FFI_KernelArgType_HostValue};
  XLA_FFI_KernelArgs arguments = {values, kernel->parameters};
  if (graph->action == XLA_FFI_RecordAction_Update)
    return graph->api->update_launch(graph->record_ctx, graph->commands[0], &arguments);

  // XLA itself makes the node depend on the commands before it.
  error = graph->api->create_launch(graph->record_ctx, kernel->name, kernel->cubin, kernel->cubin_bytes,
                                    XLA_FFI_SourceFormat_CUBIN, kernel->dims, kernel->shared_bytes, /*uses_pdl=*/true,
                                    &arguments, /*dependencies=*/NULL, 0, &graph->commands[0]);
  if (error) return error;
  *graph->num_commands = 1;
  return restore_l1((const Command*)graph->commands[0], parameters) ? NULL : fail(frame, "CUDA refused Gemel's node");
}

// Serves every stage. That of instantiating, while XLA compiles, only loads the kernel.
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version =
        (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
    metadata->state_type_id = (XLA_FFI_TypeId){0};
    xla = frame->api;
    return NULL;
  }

  const XLA_FFI_ByteSpan* digest = string_attribute(&frame->attrs, "kernel_hash");
  const XLA_FFI_ByteSpan* module = string_attribute(&frame->attrs, "module");
  if (!digest || digest->len != DIGEST_BYTES || !module) return fail(frame, "Gemel's custom call names no kernel");
  const Kernel* kernel = find(digest->ptr);
  if (!kernel) {
    char problem[2048] = "Gemel was interrupted while it loaded a kernel";
    load_kernel(digest->ptr, module->ptr, module->len, problem, sizeof problem);
    if (!(kernel = find(digest->ptr))) return fail(frame, problem);
  }
  if (frame->stage == XLA_FFI_ExecutionStage_INSTANTIATE) return NULL;

  uint64_t words[MAX_WORDS];
  const void* parameters[MAX_WORDS];
  XLA_FFI_Error* error = bind(frame, kernel, words, parameters);
  if (error) return error;
  return (frame->stage == XLA_FFI_ExecutionStage_RECORD ? record : execute)(frame, kernel, parameters);
}

// JAX's way to register a handler drops its recording stage. It does show us XLA's own, by asking for our metadata.
bool register_every_stage(const char* target, const char* platform) {
  XLA_FFI_Handler_Register_Args registration = {
      .struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE,
      .name = {target, strlen(target)},
      .platform = {platform, strlen(platform)},
      .bundle = {.instantiate = handle, .execute = handle, .record = handle},
  };
  return xla && !xla->XLA_FFI_Handler_Register(&registration);
}
