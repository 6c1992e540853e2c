#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "core/arithmetic.hpp"
#include "exports/expert_library.hpp"
#include "exports/exporters.hpp"
#include "exports/plan_facts.hpp"
#include "exports/python_source.hpp"
#include "exports/shell.hpp"
#include "exports/torchtitan_flavours.hpp"
#include "io/plain_text.hpp"
#include "planner/fast_settings.hpp"
#include "planner/target_rules.hpp"

// A recipe: a Python function that returns the trainer's config.

namespace tp_plan {
namespace {

constexpr std::int64_t kTokensPerDocument = 512;
constexpr std::int64_t kFewestDocuments = 16;

std::vector<std::string> adapted_modules(const Flavour& flavour, const Adapters& adapters) {
  std::set<std::string> names;
  for (const std::string& name : adapters.operators) {
    if (!flavour.modules.contains(name))
      throw Obstacle("an adapter on " + name + ", which has no module of its own there");
    names.insert(python_string(flavour.modules.at(name)));
  }
  return {names.begin(), names.end()};
}

void check_gpus_and_numbers(const ExportWorkload& request) {
  const ModelFacts& model = request.model;
  const Workload& workload = request.workload;
  if (is_before_ampere(request.cluster.device))
    throw Obstacle(fmt::format("its attention needs Ampere or later, and the GPU is a {}",
                               request.cluster.device.name));
  // Where all else is trained, only an indexer is frozen, and it starts at random too.
  if (const std::string method = frozen_quantisation(request.graph);
      !method.empty() && (model.adapters || model.is_partly_frozen))
    throw Obstacle(
        fmt::format("the frozen weights are quantised by {}, and it holds all weights in fp32; "
                    "plan a 16-bit checkpoint",
                    method));
  if (workload.quantised == DType::Mxfp8 || workload.quantised == DType::Nvfp4)
    throw Obstacle(
        fmt::format("its kernels for {} need a nightly build of torchao, and exports are "
                    "written only for releases",
                    name_of(workload.precision())),
        {.dtype = DType::Bf16});
  check_no_tp_overlap_on_amd(workload, request.cluster.device);
  if (workload.quantised || workload.dtype == DType::Fp16)
    throw Obstacle(fmt::format("the dtype is {}", name_of(workload.precision())),
                   {.dtype = DType::Bf16});
  if (workload.optimizer != Optimizer::AdamW)
    throw Obstacle(fmt::format("the optimizer is {}", name_of(workload.optimizer)),
                   {.optimizer = Optimizer::AdamW});
}

void check_torchtitan_workload(const ExportWorkload& request) {
  const ModelFacts& model = request.model;
  const Workload& workload = request.workload;
  check_gpus_and_numbers(request);
  check_pinned_settings({request.cluster, request.target}, workload);
  if (workload.expert_capacity) throw Obstacle("experts drop tokens past a capacity");
  if (model.is_partly_frozen) throw Obstacle("frozen parameters without adapters");
  const std::optional<Flavour> flavour = find_flavour(model);
  const bool is_own = flavour && workload.seq_len <= flavour->longest_sequence;
  if (model.adapters && !model.adapters->expert_parameters.empty())
    throw Obstacle("adapters on routed experts");
  if (is_own && model.adapters) adapted_modules(*flavour, *model.adapters);
  if (!is_own || !flavour->has_mtp)
    check_no_mtp(model.spec, "it has with a loss in chunks only for its own DeepSeek-V3");
  if (request.target.program != "transformers") {
    if (is_own) return;
    throw Obstacle("the model is none of its own sizes, or too long for them");
  }
  if (is_own) throw Obstacle("the model is one of torchtitan's own");
  const std::vector<std::string> types = {"llama", "mistral", "mixtral",
                                          "qwen2", "qwen3",   "qwen3_moe"};
  if (std::ranges::count(types, model.type) == 0 || model.is_multimodal) {
    if (flavour)
      throw Obstacle(fmt::format("its {} takes sequences of at most {} tokens", flavour->family,
                                 flavour->longest_sequence),
                     {.seq_len = flavour->longest_sequence});
    throw Obstacle(
        fmt::format("the model is none of its own sizes, and its type, {}{}, is none of those that "
                    "are exported to its backend for transformers: {}",
                    model.is_multimodal ? "multimodal " : "", model.type, join(types)));
  }
  if (model.spec.tied)
    throw Obstacle("the embeddings are tied, which its backend for transformers would undo");
  if (const auto window = model.spec.local_scores.value("window", workload.seq_len);
      window < workload.seq_len && std::ranges::any_of(model.spec.layers, &LayerKind::is_local))
    throw Obstacle(
        fmt::format(
            "attention has a window of {} tokens, which its backend for transformers would drop",
            window),
        {.seq_len = window});
  if (model.spec.attention_out_bias || model.spec.mlp_bias)
    throw Obstacle("the model has biases, which its backend for transformers would drop");
  if (model.adapters) throw Obstacle("adapters, on a model that is none of its own");
}

class RecipeWriter {
 public:
  explicit RecipeWriter(const Export& request)
      : plan_(request.plan),
        layout_(plan_.layout),
        model_(request.model),
        flavour_(find_flavour(model_)) {
    if (flavour_ && plan_.workload.seq_len > flavour_->longest_sequence) flavour_.reset();
  }

  std::string write() {
    const std::filesystem::path location = model_.location;
    const std::string folder =
        location.is_absolute() ? model_.location : "assets/hf/" + location.filename().string();
    out_.add(fmt::format(R"(assets = {}({}.get("HF_ASSETS", {})))", out_.use("os.path", "abspath"),
                         out_.use("os", "environ"), python_string(folder)));
    out_.add("parallelism = " + parallelism());
    if (flavour_) {
      add_own_model(*flavour_);
    } else {
      add_transformers_model();
    }
    if (!plan_.target->is_on("compiled")) out_.add("model.local_compile_regions = []");
    out_.add("config = " + trainer());
    // Set after the config is built, as its checks would reject cp with this attention.
    if (layout_.cp > 1) {
      out_.add(fmt::format("config.parallelism.context_parallel_degree = {}", layout_.cp));
      out_.add(fmt::format("config.parallelism.context_parallel_load_balancer = {}.Config()",
                           use("distributed.context_parallel", "HeadTailCPLoadBalancer")));
    }
    const std::vector<std::string> changes = transforms();
    out_.add(changes.empty() ? "return config"
                             : "return " + python_call(use("config.transform", "apply_transforms"),
                                                       {"config", python_list(changes)}));
    return out_.text("recipe() -> Trainer.Config");
  }

 private:
  std::string use(const std::string& module, const std::string& name) {
    return out_.use("torchtitan." + module, name);
  }

  [[nodiscard]] const char* schedule() const {
    constexpr std::array<std::pair<Schedule, const char*>, 6> kNames = {
        {{Schedule::GPipe, "GPipe"},
         {Schedule::OneFOneB, "1F1B"},
         {Schedule::Interleaved, "Interleaved1F1B"},
         {Schedule::ZeroBubble, "InterleavedZeroBubble"},
         {Schedule::ZeroBubbleV, "ZBVZeroBubble"},
         {Schedule::DualPipeV, "DualPipeV"}}};
    for (const auto& [known, name] : kNames) {
      if (known == layout_.schedule) return name;
    }
    fail_invariant("the target's rules allow only schedules that torchtitan has");
  }

  [[nodiscard]] std::string model_parts() const {
    std::vector<std::string> parts;
    const std::vector<int> layers = config_layers(layout_, model_.spec);
    for (int chunk = 0, first = 0; chunk < length(layers); first += layers[chunk++]) {
      std::vector<std::string> names;
      if (chunk == 0) names.emplace_back(R"("tok_embeddings")");
      if (layers[chunk] > 0)
        names.push_back(fmt::format(R"(*(f"layers.{{n}}" for n in range({}, {})))", first,
                                    first + layers[chunk]));
      if (chunk + 1 == length(layers)) names.emplace_back(R"("norm", "lm_head")");
      if (chunk + 1 == length(layers) && model_.spec.residual_span > 0)
        names.emplace_back(R"("output_res_norm", "output_res_proj")");
      if (!flavour_) names.emplace_back(R"("rotary_emb")");
      parts.push_back("[" + join(names) + "]");
    }
    return python_list(parts);
  }

  std::string parallelism() {
    const int shards = layout_.zero_shards / layout_.cp;
    std::vector<std::string> settings = {
        fmt::format("data_parallel_replicate_degree={}", layout_.dp / shards),
        fmt::format("data_parallel_shard_degree={}", shards),
        fmt::format("tensor_parallel_degree={}", layout_.tp()),
        fmt::format("pipeline_parallel_degree={}", layout_.pp),
        fmt::format("expert_parallel_degree={}", layout_.ep),
        fmt::format("enable_sequence_parallel={}", plan_.sequence_parallel() ? "True" : "False"),
        fmt::format(R"(fsdp_reshard_after_forward="{}")", layout_.zero == 3 ? "default" : "never")};
    // Otherwise each micro-batch would gather the weights again.
    if (layout_.zero == 2 && layout_.pp == 1 && layout_.micro_batches > 1)
      settings.emplace_back("fsdp_defer_gradient_reduction=True");
    if (layout_.pp > 1)
      settings.insert(settings.end(),
                      {fmt::format(R"(pipeline_parallel_schedule="{}")", schedule()),
                       fmt::format("num_pp_microbatches={}", layout_.micro_batches),
                       "pipeline_parallel_module_fqns_per_model_part=" + model_parts()});
    return python_call(use("config.parallelism", "ParallelismConfig"), settings);
  }

  /// Sets the rotary embedding. A flavour describes one release of a model, and other releases of
  /// the same size differ in these settings.
  void add_rope(const Rope& rope) {
    out_.add(fmt::format("for _, rope, _, _ in model.traverse({}.Config):",
                         use("models.common.rope", "RoPE")));
    const auto set = [&](const char* field, const auto& value) {
      out_.add(fmt::format("    rope.{} = {}", field, value));
    };
    if (model_.spec.compressed) {
      // Only the layers without entries have no scaling.
      out_.add(R"(    if rope.scaling == "none":)");
      out_.add(fmt::format("        rope.theta = {}",
                           model_.spec.local_rotation["theta"].get<double>()));
      out_.add("        continue");
    }
    set("theta", rope.theta);
    if (rope.kind == RopeKind::Plain) set("scaling", R"("none")");
    if (rope.kind == RopeKind::Llama3) {
      set("scaling", R"("llama")");
      set("scaling_factor", rope.factor);
      set("low_freq_factor", rope.stated_or("low_freq_factor", 1));
      set("high_freq_factor", rope.stated_or("high_freq_factor", 4));
      set("original_max_position_embeddings", rope.original_length);
    }
    if (rope.kind != RopeKind::Yarn) return;
    set("scaling", R"("yarn")");
    set("rope_factor", rope.factor);
    set("beta_fast", rope.stated_or("beta_fast", 32));
    set("beta_slow", rope.stated_or("beta_slow", 1));
    set("original_seq_len", rope.original_length);
    set("truncate", rope.truncates() ? "True" : "False");
  }

  /// Sets the router, because torchtitan's DeepSeek flavours do not all route as the released
  /// models do.
  void add_router(const Json& routing) {
    const bool is_sigmoid = routing.value("scoring", "softmax") == "sigmoid";
    out_.add(fmt::format("for _, router, _, _ in model.traverse({}.Config):",
                         use("models.common.moe.moe", "TokenChoiceTopKRouter")));
    out_.add(fmt::format("    router.score_func = {}.Config()",
                         use("models.common", is_sigmoid ? "Sigmoid" : "Softmax")));
    out_.add(fmt::format("    router.route_norm = {}",
                         routing["normalised"] == true ? "True" : "False"));
    out_.add(fmt::format("    router.route_scale = {}", routing.value("scale", 1.0)));
  }

  void add_own_model(const Flavour& flavour) {
    const int mtp_depth = model_.spec.mtp_depth;
    std::string options = layout_.cp > 1 ? R"(, attn_backend="flex")" : "";
    if (mtp_depth > 0) options += fmt::format(", num_mtp_layers={}", mtp_depth);
    // The plan neither trains the indexer nor prices its loss.
    if (model_.spec.indexer) options += ", indexer_loss_coeff=0";
    out_.add(fmt::format(R"(model = {}("{}", seq_len={}, parallelism=parallelism{}))",
                         use("models." + flavour.family, "build_model_config"), flavour.name,
                         plan_.workload.seq_len, options));
    if (flavour.has_vision) out_.add("model.vision_encoder = None");
    if (model_.rope) add_rope(*model_.rope);
    if (model_.spec.latent) add_router(model_.spec.experts.routing);
    out_.add(fmt::format("loss = {}.Config(global_vocab_size={}(model){})",
                         mtp_depth > 0 ? use("models.deepseek_v3", "MTPLoss")
                                       : use("components.loss", "CrossEntropyLoss"),
                         use("models.common.config_utils", "decoder_vocab_size"),
                         mtp_depth > 0 ? ", mtp_scale=0.1" : ""));
    out_.add(fmt::format(
        "loss = {}.Config(loss_fn=loss, num_chunks={})",
        use("components.loss", "ChunkedLossWrapper"),
        std::gcd(plan_.workload.seq_len / layout_.cp, plan_.target->traits.loss_chunks)));
  }

  void add_transformers_model() {
    const std::string backend = "experiments.transformers_modeling_backend";
    // In this backend a micro-batch is one row of tokens, so the mask must keep the sequences
    // apart.
    out_.add(fmt::format(
        R"(model = {}.Config(model_config={}(attn_mask_type="block_causal")))",
        use(backend, "HFTransformerModel"),
        use(backend, model_.has_experts() ? "TitanMoeModelConfig" : "TitanModelConfig")));
    out_.add(fmt::format(
        "model.load_hf_config(hf_model_id=assets, max_context_length={}, deterministic=False)",
        plan_.workload.seq_len));
    out_.add(fmt::format("loss = {}.Config(global_vocab_size=model.vocab_size)",
                         use("components.loss", "CrossEntropyLoss")));
  }

  std::string recomputation() {
    const Recompute level = uniform_recompute(plan_);
    if (level == Recompute::None) return "None";
    const std::string module = "distributed.activation_remat";
    if (level == Recompute::Full) return use(module, "FullActivationRematConfig") + "()";
    // torchtitan's default would also save the experts' rows, and the tokens that tp has gathered.
    return python_call(
        use(module, "ActivationRematConfig"),
        {R"(save_regions=["*"])",
         fmt::format(R"(recompute_regions=["*tp_gather"{}])",
                     model_.has_experts() ? R"(, "*routed_experts.*", "*.wo.*")" : "")});
  }

  std::string trainer() {
    const Workload& workload = plan_.workload;
    const std::int64_t tokens = plan_.micro_batch() * workload.seq_len;
    std::vector<std::string> settings = {
        "model=model", "hf_assets_path=assets", "parallelism=parallelism", "loss=loss",
        "activation_remat=" + recomputation(),
        // A trial's few steps must give reports after those of the warm-up.
        "metrics=" + use("observability.metrics", "MetricsProcessor") + ".Config(log_freq=5)",
        "training=" +
            python_call(
                use("config", "TrainingConfig"),
                {fmt::format("max_context_length={}", workload.seq_len),
                 fmt::format("num_tokens_per_microbatch_per_dp_rank={}", tokens),
                 fmt::format("num_tokens_per_train_step={}",
                             workload.global_batch * workload.seq_len),
                 fmt::format(R"(mixed_precision_param="{}")",
                             workload.dtype == DType::Bf16 ? "bfloat16" : "float32"),
                 fmt::format("disable_cuda_graphs={}", replays_graphs(plan_) ? "False" : "True"),
                 "steps=20"}),
        "optim=" +
            python_call(use("components.optim", "Optim") + ".Config",
                        {fmt::format(
                            R"(optimizer={}.Config(optimizers=[{}.Config(pattern=".*", lr=1e-4)]))",
                            use("components.optim", "OptimizersContainer"),
                            use("components.optim", "AdamW"))}),
        "dataloader=" +
            python_call(use("components.data", "GrainDataLoader") + ".Config",
                        {fmt::format(R"(dataset={}(dataset={}["c4"]))",
                                     use("components.data", "ConcatThenSplitPackingConfig"),
                                     use("components.data.text_datasets", "DATASETS")),
                         fmt::format("max_num_documents={}",
                                     std::max(kFewestDocuments, tokens / kTokensPerDocument))})};
    if (model_.adapters)
      settings.push_back(
          fmt::format("checkpointer={}.Config(initial_load_path=assets, initial_load_in_hf=True)",
                      use("components.checkpointer", "CheckpointManager")));
    return python_call(use("trainer", "Trainer") + ".Config", settings);
  }

  std::string context_transform() {
    const auto pair = [&](const std::string& kernel) {
      return fmt::format("{}: {}", use("models.common.attention.attention", kernel),
                         use("models.common.attention.cp_attention", "AllGatherKV" + kernel));
    };
    std::vector<std::string> kernels = {
        model_.spec.latent
            ? fmt::format("{}: {}", use("models.common.attention.mla", "MLAAttention"),
                          use("models.common.attention.cp_mla", "AllGatherKVMLAFlexAttention"))
            : pair("FlexInnerAttention")};
    if (std::ranges::any_of(model_.spec.layers, &LayerKind::is_local))
      kernels.push_back(pair("SlidingWindowFlexInnerAttention"));
    if (const auto& recurrent = model_.spec.recurrent) {
      const bool is_kda = recurrent->kind == Recurrence::Kda;
      const std::string module = is_kda ? "kda" : "gdn";
      const std::string kernel = is_kda ? "InnerKDA" : "InnerGDN";
      kernels.push_back(
          fmt::format("{}: {}", use("models.common.attention." + module, kernel),
                      use("models.common.attention.cp_" + module, "ContextParallel" + kernel)));
    }
    return python_call(use("config.transform", "ContextParallelTransform"),
                       {"inner_attention_map={" + join(kernels) + "}"});
  }

  std::string dispatcher_transform(const char* dispatcher) {
    const std::int64_t tokens = plan_.micro_batch() * plan_.workload.seq_len;
    return python_call(use("config.transform", "TokenDispatcherTransform"),
                       {"dispatcher=" + use("models.common.moe.token_dispatcher", dispatcher),
                        fmt::format("num_max_tokens_per_rank={}",
                                    ceil_div(tokens, std::int64_t{layout_.cp} * layout_.tp()))});
  }

  std::vector<std::string> transforms() {
    std::vector<std::string> all;
    if (layout_.cp > 1) all.push_back(context_transform());
    const Dispatcher dispatcher = dispatcher_of(plan_);
    if (dispatcher == Dispatcher::DeepEp)
      all.push_back(dispatcher_transform("DeepEPTokenDispatcher"));
    if (dispatcher == Dispatcher::HybridEp)
      all.push_back(dispatcher_transform("HybridEPTokenDispatcher"));
    if (overlaps_tp(plan_))
      all.push_back(use("config.transform", "AsyncTensorParallelTransform") +
                    "(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)");
    if (const auto& adapters = model_.adapters)
      all.push_back(python_call(
          use("config.transform", "LoRATransform"),
          {fmt::format("rank={}", adapters->rank), fmt::format("alpha={}", adapters->alpha),
           "target_modules=[" + join(adapted_modules(flavour_.value(), *adapters)) + "]"}));
    return all;
  }

  const Plan& plan_;
  const Layout& layout_;
  const ModelFacts& model_;
  std::optional<Flavour> flavour_;
  PythonFunction out_;
};

std::vector<std::string> torchtitan_installs(const Export& request) {
  std::vector<std::string> installs = {"torchtitan 0.4 with PyTorch 2.16"};
  const Cluster& cluster = request.plan.cluster;
  if (cluster.device.is_amd()) installs[0] += " for ROCm";
  // Hopper and Blackwell are the GPUs that have a better kernel than FlashAttention-2.
  if (request.plan.target->program == "transformers") {
    installs.emplace_back("transformers 5");
  } else if (request.plan.layout.cp == 1 && !cluster.device.is_amd() &&
             cluster.device.portable_attention_share < 1) {
    installs.emplace_back(
        "on Hopper FlashAttention-3 (the module flash_attn_interface), and on Blackwell "
        "flash-attn-4");
  }
  if (std::string library = expert_library_package(request.plan, 2); !library.empty())
    installs.push_back(std::move(library));
  return installs;
}

Launch torchtitan_launch(const Export& request) {
  const std::filesystem::path file = request.file;
  if (file.extension() != ".py" || file.stem().has_extension())
    throw InputError(request.file + ": torchtitan imports a recipe as a module",
                     "name it like recipe.py, with no other dot");
  Hosts hosts(request.plan.cluster, request.plan.cluster.devices);
  hosts.environment.merge(expert_library_environment(request.plan));
  const std::string path = file.has_parent_path()
                               ? fmt::format(R"(PYTHONPATH={}"${{PYTHONPATH:+:$PYTHONPATH}}" )",
                                             shell_word(file.parent_path().string()))
                               : "";
  const std::string command = fmt::format("{}{} -m torchtitan.train --module {} --config recipe",
                                          path, torchrun(hosts), shell_word(file.stem().string()));
  const std::vector<std::string> installs = torchtitan_installs(request);
  // Python takes the first comment that looks like this for the file's encoding.
  std::string text = "# coding: utf-8\n";
  for (const std::string& paragraph : request.heading) text += comment(paragraph);
  text += comment(installs_text(installs));
  text += comment(
      fmt::format("HF_ASSETS names the model's folder from Hugging Face, for its {}. The data, the "
                  "steps and the "
                  "learning rate make a trial run: put in your own.",
                  request.model.adapters ? "tokenizer and weights"
                                         : "config and tokenizer; the weights start at random"));
  text += "\n" + RecipeWriter(request).write() + "\n\n";
  text += comment(fmt::format("Launch this, saved as {}, with the line below. {}", file.string(),
                              hosts.instructions()));
  text += "# " + plain_line(command) + "\n";
  return {std::move(text),
          command,
          {},
          std::make_shared<const Json>(Json::object()),
          installs,
          slurm_script(command, request.plan.cluster, hosts),
          {},
          "train.log",
          "save the output of any node"};
}

}  // namespace

Exporter torchtitan_exporter() {
  return {"torchtitan", "recipe.py", check_torchtitan_workload, torchtitan_launch};
}

}  // namespace tp_plan
