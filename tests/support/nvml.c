// A stand-in for libnvidia-ml.so.1. At each call it reads the file that NVML_STAND_IN names, which
// nvml.py writes: a line `GPU KEY ERROR VALUE RATE SINCE` for each field.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { kInvalid = 2, kNotSupported = 3, kNotFound = 6, kTooSmall = 7, kNoDriver = 9, kVersion = 25 };
typedef unsigned long long u64;
typedef long Gpu;  // the index, plus 1

static int get(Gpu gpu, const char* key, double* out) {
  const char* path = getenv("NVML_STAND_IN");
  FILE* file = path ? fopen(path, "re") : NULL;
  if (!file) return kNoDriver;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  char name[64];
  int index, error, result = kNotSupported;
  double value, rate, since;
  while (fscanf(file, "%d %63s %d %lf %lf %lf", &index, name, &error, &value, &rate, &since) == 6) {
    if (index != gpu - 1) continue;
    if (!strcmp(name, "everything") && error) {
      result = error;
      break;
    }
    if (strcmp(name, key)) continue;
    result = error;
    *out = value + rate * (now.tv_sec + now.tv_nsec / 1e9 - since);
  }
  fclose(file);
  return result;
}

#define READ(gpu, key, place)            \
  do {                                   \
    double value_;                       \
    int error_ = get(gpu, key, &value_); \
    if (error_) return error_;           \
    place = value_;                      \
  } while (0)
#define FIELD(name, key, place, ...)              \
  int nvmlDeviceGet##name(Gpu gpu, __VA_ARGS__) { \
    READ(gpu, key, place);                        \
    return 0;                                     \
  }

FIELD(PowerUsage, "milliwatts", *out, unsigned* out)
FIELD(TotalEnergyConsumption, "millijoules", *out, u64* out)
FIELD(MemoryInfo, "old_memory_bytes", out[2], u64* out)
FIELD(Temperature, "old_temperature", *out, int sensor, unsigned* out)
FIELD(ClockInfo, clock == 1 ? "sm_clock" : "other_clock", *out, int clock, unsigned* out)
FIELD(EncoderUtilization, "encoder", *out, unsigned* out, unsigned* period)
FIELD(DecoderUtilization, "decoder", *out, unsigned* out, unsigned* period)
FIELD(JpgUtilization, "jpg", *out, unsigned* out, unsigned* period)
FIELD(ViolationStatus, policy ? "old_thermal_ns" : "old_power_ns", out[1], int policy, u64* out)
FIELD(CurrentClocksEventReasons, "reasons", *out, u64* out)
FIELD(CurrentClocksThrottleReasons, "old_reasons", *out, u64* out)
FIELD(PcieReplayCounter, "pcie_replays", *out, unsigned* out)

typedef struct {
  unsigned version;
  u64 total, reserved, free, used;
} Memory;

int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, Memory* out) {
  if (out->version != (2 << 24 | sizeof *out)) return kVersion;
  READ(gpu, "memory_bytes", out->used);
  return 0;
}

typedef struct {
  unsigned version, sensor;
  int degrees;
} Temperature;

int nvmlDeviceGetTemperatureV(Gpu gpu, Temperature* out) {
  if (out->version != (1 << 24 | sizeof *out)) return kVersion;
  if (out->sensor) return kInvalid;
  READ(gpu, "temperature", out->degrees);
  return 0;
}

int held;  // initialisations and GPM samples, for a test of leaks

int nvmlDeviceGetCount_v2(unsigned* out) {
  READ(0, "count", *out);
  return 0;
}

int nvmlInitWithFlags(unsigned flags) {
  int error = nvmlDeviceGetCount_v2(&flags);
  held += !error;
  return error;
}

int nvmlShutdown(void) {
  --held;
  return 0;
}

const char* nvmlErrorString(int error) { return "Stand-in error"; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu* out) {
  READ(index + 1, "handle", *out);
  return 0;
}

int nvmlDeviceGetUUID(Gpu gpu, char* out, unsigned size) {
  snprintf(out, size, "GPU-%08lx-5a5a-5a5a-5a5a-5a5a5a5a5a5a", gpu - 1);
  return 0;
}

int nvmlDeviceGetName(Gpu gpu, char* out, unsigned size) {
  snprintf(out, size, "NVIDIA Stand-in");
  return 0;
}

int nvmlDeviceGetUtilizationRates(Gpu gpu, unsigned* out) {
  READ(gpu, "busy", out[0]);
  READ(gpu, "memory_busy", out[1]);
  return 0;
}

typedef struct {
  unsigned id, scope;
  long long time, latency;
  unsigned type, error;
  u64 value;
} Field;

int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field* fields) {
  for (Field* field = fields; field < fields + count; ++field) {
    char key[32];
    double value = 0;
    snprintf(key, sizeof key, "field_%u", field->id);
    const char* name = field->id == 74 ? "power_ns" : field->id == 75 ? "thermal_ns" : key;
    field->error = get(gpu, name, &value);
    // NVLink 5 counts by link, and the widest scope is their sum. Here link 0 has no errors.
    if (field->id >= 201 && field->id <= 225 && field->scope != ~0u) value = 0;
    field->type = 3;
    field->value = value;
  }
  return 0;
}

typedef struct {
  unsigned pid;
  u64 time;
  unsigned sm, memory, encoder, decoder;
} ProcessSample;

// Two processes, of which one has two samples.
int nvmlDeviceGetProcessUtilization(Gpu gpu, ProcessSample* out, unsigned* count, u64 seen) {
  unsigned each;
  READ(gpu, "process_sm", each);
  if (!each) return kNotFound;
  *count = 3;
  if (!out) return kTooSmall;
  out[0] = (ProcessSample){.pid = 7, .time = seen + 2, .sm = each};
  out[1] = (ProcessSample){.pid = 7, .time = seen + 1, .sm = 1};
  out[2] = (ProcessSample){.pid = 8, .time = seen + 2, .sm = each};
  return 0;
}

typedef struct {
  unsigned version, count;
  long *earlier, *later;
  unsigned id, error;
  double value;
} GpmRequest;

int nvmlGpmQueryDeviceSupport(Gpu gpu, unsigned* out) {
  READ(gpu, "gpm", out[1]);
  return 0;
}

int nvmlGpmSampleAlloc(long** out) {
  *out = calloc(2, sizeof(long));
  ++held;
  return 0;
}

int nvmlGpmSampleFree(long* sample) {
  free(sample);
  --held;
  return 0;
}

int nvmlGpmSampleGet(Gpu gpu, long* sample) {
  static long taken;
  READ(gpu, "handle", sample[0]);
  sample[1] = ++taken;
  return 0;
}

int nvmlGpmMetricsGet(GpmRequest* request) {
  long first = request->earlier[1];
  if (request->version != 1 || request->id != 2) return kInvalid;
  if (!first || first >= request->later[1]) return kInvalid;
  request->error = get(request->later[0], "gpm_sm", &request->value);
  return 0;
}
