// A stand-in for libamd_smi.so with three GPUs: one that gives all, one that leaves fields blank or
// unsupported as older ones do, and one that cannot be identified. The test supplies the functions
// that are not here, as "not supported".
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kNotSupported = 2, kNoPermission = 10, kBusy = 30, kNoDriver = 34 };
enum { kAccumulatorsAt = 424 };  // in amdsmi_gpu_metrics_t
typedef long Gpu;  // 1, 2 or 3

int amdsmi_init(uint64_t flags) { return getenv("AMD_STAND_IN_NO_DRIVER") ? kNoDriver : 0; }
int amdsmi_shut_down(void) { return 0; }

int amdsmi_get_socket_handles(uint32_t* count, long* out) {
  *count = 1;
  if (out) *out = 1;
  return 0;
}

int amdsmi_get_processor_handles(long socket, uint32_t* count, Gpu* out) {
  *count = 3;
  for (int i = 0; out && i < 3; ++i) out[i] = i + 1;
  return 0;
}

int amdsmi_get_gpu_device_uuid(Gpu gpu, uint32_t* size, char* out) {
  snprintf(out, *size, "amd-%ld", gpu);
  return gpu == 3 ? kNoPermission : 0;
}

int amdsmi_get_gpu_enumeration_info(Gpu gpu, uint32_t* out) {
  out[3] = 2 - gpu;  // HIP counts the other way
  return 0;
}

int amdsmi_get_gpu_asic_info(Gpu gpu, char* out) {
  strcpy(out, "Instinct Stand-in");
  return 0;
}

int amdsmi_get_power_info(Gpu gpu, uint32_t* out) {
  out[2] = gpu == 1 ? 550 : UINT32_MAX;
  out[3] = 410;
  return 0;
}

int amdsmi_get_energy_count(Gpu gpu, uint64_t* count, float* microjoules, uint64_t* time) {
  *count = 2000000000000;
  *microjoules = 15.25;
  return gpu == 1 ? 0 : kNotSupported;
}

int amdsmi_get_gpu_activity(Gpu gpu, uint32_t* out) {
  out[0] = 96;
  out[1] = 35;
  out[2] = gpu == 1 ? 0 : UINT16_MAX;
  return 0;
}

int amdsmi_get_gpu_memory_usage(Gpu gpu, int type, uint64_t* out) {
  *out = type == 0 ? 64000000000 : 1;
  return gpu == 1 ? 0 : kBusy;
}

int amdsmi_get_temp_metric(Gpu gpu, int sensor, int metric, int64_t* out) {
  *out = gpu == 1 ? 71 : 68500;
  return sensor == 1 && metric == 0 ? 0 : kNotSupported;
}

int amdsmi_get_gpu_total_ecc_count(Gpu gpu, uint64_t* out) {
  out[0] = 9;
  out[1] = 2;
  return gpu == 1 ? 0 : kNoPermission;
}

// AMD_STAND_IN_MI300 gives the accumulation counter, and then the five residencies.
int amdsmi_get_gpu_metrics_info(Gpu gpu, char* out) {
  const char* counts = getenv("AMD_STAND_IN_MI300");
  uint64_t* accumulators = (uint64_t*)(out + kAccumulatorsAt);
  memset(out, gpu == 1 && !counts ? 1 : 0xff, 128);  // which covers both throttle statuses
  memset(accumulators, 0xff, 6 * sizeof *accumulators);
  for (int i = 0; counts && i < 6; ++i) accumulators[i] = strtoull(counts, (char**)&counts, 10);
  return 0;
}
