#include "api/local_cluster.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "api/attention_check.hpp"
#include "backend/modules.hpp"
#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "core/files.hpp"
#include "core/host.hpp"
#include "core/host_links.hpp"
#include "cost/cluster_file.hpp"
#include "cost/cluster_presets.hpp"
#include "cost/data.hpp"

namespace tp_plan {
namespace {

/// The newest that is no newer than the GPU.
JsonNode generation_of(const GpuInfo& gpu) {
  const std::vector<JsonNode> all =
      JsonNode::parse(gpu_generations_json(), "the GPU generations").items();
  return *std::ranges::find_if(all.rbegin(), all.rend() - 1, [&](const JsonNode& generation) {
    return generation["capability"].count(0, 1000) <= (10 * gpu.major) + gpu.minor;
  });
}

void describe_device(const GpuInfo& gpu, const JsonNode& generation, DeviceSpec& device) {
  // A preset's efficiencies are shares of its datasheet peak, so that chip keeps its peak.
  if (gpu.multiprocessors != device.multiprocessors || !generation["is_the_preset"].boolean()) {
    const auto peak = [&](const char* key) {
      return gpu.multiprocessors * gpu.clock_hz * generation[key].number(1, 1e6);
    };
    device.peak_flops = {};
    device.peak_flops[ordinal(DType::Fp32)] = peak("fp32_flops_per_clock");
    device.peak_flops[ordinal(DType::Bf16)] = device.peak_flops[ordinal(DType::Fp16)] =
        peak("half_flops_per_clock");
    device.basis = Basis::Datasheet;
  }
  constexpr std::int64_t kLibraryBytes = 192
                                         << 20;  // kernels and handles that are yet to be loaded
  device.name = gpu.name;
  device.multiprocessors = gpu.multiprocessors;
  device.memory_bandwidth = gpu.memory_bandwidth;
  device.memory_bytes = gpu.free_bytes;
  device.context_bytes = kGpuScratchBytes + kLibraryBytes;
}

/// The largest size at which each run of consecutive GPUs is joined by NVLink.
int nvlink_domain(Gpus& gpus, int count) {
  const auto is_joined = [&](int size) {
    for (int gpu = 0; gpu < count; ++gpu) {
      for (int other = gpu / size * size; other < gpu; ++other) {
        if (!gpus.joined_by_nvlink(gpu, other)) return false;
      }
    }
    return true;
  };
  const std::vector<int> sizes = divisors(count);
  return *std::ranges::find_if(sizes.rbegin(), sizes.rend(), is_joined);
}

double rate_or_assumed(std::optional<double> found, double assumed, const char* link,
                       const Reporter& reporter) {
  if (!found) {
    reporter.note(
        fmt::format("the {} does not state its rate, so {}B/s is assumed; `calibrate` measures it",
                    link, format_count(assumed)));
  }
  return found.value_or(assumed);
}

void add_network(Cluster& cluster, int per_host, const Reporter& reporter) {
  if (per_host >= cluster.devices) return;
  if (!cluster.links.empty()) cluster.links.back().devices = per_host;
  cluster.links.push_back(
      {.name = "network",
       .bandwidth = rate_or_assumed(network_bandwidth(), 1.25e9, "network", reporter) / per_host,
       .latency_s = 30e-6,
       .hop_latency_s = 5e-6,
       .efficiencies = {}});
}

/// Unless a file says otherwise, CPU ranks share what the job really has.
void fit_to_job(Cluster& cluster, const Job& job) {
  if (job.processes() == nullptr) return;
  share_cores(cluster, job.cores());
  cluster.device.memory_bytes = host_memory_bytes() / length(job.neighbours());
}

Cluster local_cpus(const Job& job, const Reporter& reporter) {
  const bool launched = job.processes() != nullptr;
  Cluster cluster = load_cluster(fmt::format("cpu:{}", launched ? job.count() : job.cores()));
  fit_to_job(cluster, job);
  if (launched) add_network(cluster, length(job.neighbours()), reporter);
  return cluster;
}

Cluster local_cluster(Job& job, const Reporter& reporter) {
  std::optional<Site> site;
  std::string obstacle;
  try {
    site = gpu_site(open_cuda_module(), job);
  } catch (const RunError& error) {
    obstacle = problem_of(error);
  }
  obstacle = std::ranges::max(job.exchange(obstacle, "to look for GPUs"));
  if (obstacle.empty()) return local_gpus(*site, reporter);
  reporter.note(fmt::format("local means CPU ranks here, as {}", obstacle));
  return local_cpus(job, reporter);
}

Cluster named_cluster(const std::string& name, const Job& job, const Reporter& reporter) {
  Cluster cluster = load_cluster(name);
  std::error_code ignored;
  if (supplied_document(name) != nullptr || std::filesystem::exists(name, ignored)) return cluster;
  if (cluster.device.kind == DeviceKind::Cpu) {
    fit_to_job(cluster, job);
  } else if (cuda_module_lacks_fused_attention()) {
    cluster.device.attention = AttentionMethod::Tiled;
    reporter.note("attention is priced as tiled, since this build's CUDA backend has no cuDNN");
  }
  return cluster;
}

}  // namespace

bool is_local(const std::string& cluster) { return is_keyword(cluster, "local"); }

Cluster find_cluster(const std::string& cluster, Job& job, const Reporter& reporter) {
  Cluster own =
      is_local(cluster) ? local_cluster(job, reporter) : named_cluster(cluster, job, reporter);
  if (job.processes() == nullptr) return own;
  return read_cluster(
      JsonNode::parse(job.exchange(cluster_json(own).dump(), "to read the cluster")[0], cluster));
}

Cluster local_gpus(const Site& site, const Reporter& reporter) {
  Job& job = *site.job;
  const bool launched = job.processes() != nullptr;
  const int per_host = launched ? length(job.neighbours()) : site.gpus->count();
  GpuInfo gpu = site.gpus->describe(site.first_gpu);
  for (int index = 1; !launched && index < per_host; ++index) {
    const GpuInfo other = site.gpus->describe(index);
    if (other.name != gpu.name) {
      throw RunError(
          fmt::format("GPU 0 is {} and GPU {} is {}, but a cluster has one kind\n  choose GPUs "
                      "with CUDA_VISIBLE_DEVICES",
                      gpu.name, index, other.name));
    }
    gpu.free_bytes = std::min(gpu.free_bytes, other.free_bytes);
  }
  for (const std::string& free :
       job.exchange(std::to_string(gpu.free_bytes), "to look at their GPUs"))
    gpu.free_bytes = std::min<std::int64_t>(gpu.free_bytes, std::stoll(free));

  const JsonNode generation = generation_of(gpu);
  Cluster cluster = load_cluster(generation["preset"].text() + ":1");
  cluster.devices = launched ? job.count() : per_host;
  cluster.name = fmt::format("local:{}", cluster.devices);
  describe_device(gpu, generation, cluster.device);
  if (const auto fault = fused_attention_fault(site)) {
    cluster.device.attention = AttentionMethod::Tiled;
    reporter.note("attention is priced as tiled: " + *fault);
  }

  const bool sees_all = site.gpus->count() >= per_host;
  if (!sees_all)
    reporter.note("each process sees only its own GPU, so PCIe is assumed between them");
  const int domain = sees_all ? nvlink_domain(*site.gpus, per_host) : 1;
  Link nvlink = cluster.links[0];
  nvlink.bandwidth = generation["nvlink"].quantity(Unit::BytesPerSecond);
  nvlink.devices = domain;
  cluster.links.clear();
  if (domain > 1) cluster.links.push_back(nvlink);
  if (domain < per_host || cluster.devices == 1) {
    cluster.links.push_back(
        {.name = domain > 1 ? "pcie" : "node",
         .bandwidth = rate_or_assumed(pcie_bandwidth(gpu.bus_id), 16e9, "PCIe slot",
                                      per_host > 1 ? reporter : Reporter{}),
         .efficiencies = {}});
  }
  add_network(cluster, per_host, reporter);
  cluster.links.back().devices = kMaxDevices;
  return cluster;
}

}  // namespace tp_plan
