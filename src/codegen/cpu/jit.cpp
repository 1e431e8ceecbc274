#include "codegen/cpu/jit.h"

#include <dlfcn.h>
#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/ExecutionEngine/Orc/AbsoluteSymbols.h>
#include <llvm/ExecutionEngine/Orc/Core.h>
#include <llvm/ExecutionEngine/Orc/JITTargetMachineBuilder.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>

#include <future>
#include <map>
#include <mutex>

#include "codegen/cpu/emitter.h"
#include "support/errors.h"

namespace firesteel::cpu {
namespace {

namespace orc = llvm::orc;

void succeed(llvm::Error error) {
  if (error) fail("LLVM: ", llvm::toString(std::move(error)));
}

template <class T>
T value_of(llvm::Expected<T> result) {
  succeed(result.takeError());
  return std::move(*result);
}

std::unique_ptr<llvm::TargetMachine> make_target(Isa isa) {
  static const bool kInitialized =
      !llvm::InitializeNativeTarget() && !llvm::InitializeNativeTargetAsmPrinter();
  ensure(kInitialized, "this LLVM has no code generator for this CPU");
  orc::JITTargetMachineBuilder builder = value_of(orc::JITTargetMachineBuilder::detectHost());
  if (builder.getTargetTriple().isX86() && isa != Isa::Avx512)
    builder.addFeatures({isa == Isa::Avx2 ? "-avx512f" : "-avx"});
  // Multiplies and adds fuse only where a kernel says so.
  builder.getOptions().AllowFPOpFusion = llvm::FPOpFusion::Standard;
  builder.setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
  return value_of(builder.createTargetMachine());
}

std::string symbol_of(size_t number) { return concat("kernel", number); }

struct Job {
  const Kernel* kernel;
  VectorPlan plan;
  std::shared_ptr<CompiledKernel> compiled;
};

/// The vectors are explicit, so all that is left to LLVM's IR passes is to share and hoist.
std::string generate(std::span<const Job* const> jobs, Isa isa, llvm::CodeGenFileType file_type) {
  const std::unique_ptr<llvm::TargetMachine> target = make_target(isa);
  llvm::LLVMContext context;
  llvm::Module module("firesteel", context);
  module.setDataLayout(target->createDataLayout());
  module.setTargetTriple(target->getTargetTriple());
  for (size_t k = 0; k < jobs.size(); ++k) {
    const llvm::Function* function = emit_kernel(module, symbol_of(k), *jobs[k]->kernel, jobs[k]->plan, isa);
    std::string problem;
    llvm::raw_string_ostream report(problem);
    if (llvm::verifyFunction(*function, &report))
      fail("the code for this kernel is malformed: ", problem, *jobs[k]->kernel);
  }
  llvm::SmallString<0> output;
  llvm::raw_svector_ostream stream(output);
  llvm::legacy::PassManager passes;
  passes.add(llvm::createTargetTransformInfoWrapperPass(target->getTargetIRAnalysis()));
  passes.add(llvm::createPromoteMemoryToRegisterPass());
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createLICMPass());
  ensure(!target->addPassesToEmitFile(passes, stream, nullptr, file_type),
         "LLVM cannot emit code for this CPU");
  passes.run(module);
  return std::string(output);
}

/// Finds the functions that kernels call, in this library and those that it links.
class HostSymbols final : public orc::DefinitionGenerator {
 public:
  explicit HostSymbols(Isa isa) : isa_(isa) {}

  llvm::Error tryToGenerate(orc::LookupState& /*state*/, orc::LookupKind /*kind*/, orc::JITDylib& library,
                            orc::JITDylibLookupFlags /*flags*/, const orc::SymbolLookupSet& wanted) override {
    orc::SymbolMap found;
    for (const auto& [symbol, flags] : wanted) {
      const std::string name = (*symbol).str();
      const void* address = name == kTransposeSymbol
                                ? reinterpret_cast<void*>(microkernels_for(isa_).transpose_bits)
                                : dlsym(RTLD_DEFAULT, name.c_str());
      if (address != nullptr)
        found[symbol] = {orc::ExecutorAddr::fromPtr(address), llvm::JITSymbolFlags::Exported};
    }
    return library.define(orc::absoluteSymbols(std::move(found)));
  }

 private:
  Isa isa_;
};

/// One object file, linked into this process.
class LoadedCode {
 public:
  LoadedCode(const std::string& object, Isa isa)
      : session_(value_of(orc::SelfExecutorProcessControl::Create())),
        linker_(session_),
        library_(session_.createBareJITDylib("kernels")) {
    library_.addGenerator(std::make_unique<HostSymbols>(isa));
    succeed(linker_.add(library_, llvm::MemoryBuffer::getMemBufferCopy(object)));
  }
  LoadedCode(const LoadedCode&) = delete;
  LoadedCode& operator=(const LoadedCode&) = delete;
  ~LoadedCode() { llvm::consumeError(session_.endSession()); }

  orc::ExecutorAddr find(const std::string& name) {
    return value_of(session_.lookup({&library_}, name)).getAddress();
  }

 private:
  orc::ExecutionSession session_;
  orc::ObjectLinkingLayer linker_;
  orc::JITDylib& library_;
};

void compile_and_load(const std::vector<const Job*>& jobs, Isa isa) {
  const auto code = std::make_shared<LoadedCode>(generate(jobs, isa, llvm::CodeGenFileType::ObjectFile), isa);
  for (size_t k = 0; k < jobs.size(); ++k) {
    const Job& job = *jobs[k];
    CompiledKernel& compiled = *job.compiled;
    compiled = {.units = product(job.plan.unit_counts()),
                .cycles = estimate_cycles(*job.kernel, isa),
                .scratch_bytes = scratch_layout(*job.kernel, job.plan).back(),
                .code = code};
    if (job.kernel->is_epilogue) {
      compiled.epilogue = code->find(symbol_of(k)).toPtr<EpilogueFunction>();
    } else {
      compiled.rows = code->find(symbol_of(k)).toPtr<RowsFunction>();
    }
  }
}

/// The kernels of live programs, by their text.
class KernelPool {
 public:
  std::shared_ptr<const CompiledKernel> find(Isa isa, const std::string& text) {
    const std::scoped_lock lock(mutex_);
    const auto found = kernels_.find({isa, text});
    return found == kernels_.end() ? nullptr : found->second.lock();
  }

  void add(Isa isa, std::span<const std::string> texts, const CompiledKernels& compiled) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(kernels_, [](const auto& entry) { return entry.second.expired(); });
    for (size_t k = 0; k < texts.size(); ++k) kernels_[{isa, texts[k]}] = compiled.kernels[k];
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<Isa, std::string>, std::weak_ptr<const CompiledKernel>> kernels_;
};

size_t size_of(const Job& job) {
  size_t size = 0;
  for (const Stage& stage : job.kernel->stages) size += stage.body.size() + 8;
  return size;
}

}  // namespace

CompiledKernels compile_kernels(std::span<const Kernel> kernels, std::span<const std::string> texts, Isa isa,
                                int64_t threads) {
  static KernelPool pool;
  CompiledKernels result;
  std::vector<Job> jobs;
  for (size_t k = 0; k < kernels.size(); ++k) {
    if (result.kernels.emplace_back(pool.find(isa, texts[k]))) continue;
    jobs.push_back({&kernels[k], plan_vectors(kernels[k], isa), std::make_shared<CompiledKernel>()});
    result.kernels.back() = jobs.back().compiled;
  }
  result.newly_compiled = std::ssize(jobs);
  if (jobs.empty()) return result;

  // Each module has a fixed cost, so a thread gets one, and the largest kernels are dealt first.
  std::ranges::sort(jobs, std::greater(), size_of);
  std::vector<std::vector<const Job*>> batches(std::min(result.newly_compiled, threads));
  std::vector<size_t> loads(batches.size());
  for (const Job& job : jobs) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += size_of(job);
    batches[lightest - loads.begin()].push_back(&job);
  }
  std::vector<std::future<void>> others;
  for (size_t k = 1; k < batches.size(); ++k)
    others.push_back(std::async(std::launch::async, compile_and_load, batches[k], isa));
  compile_and_load(batches[0], isa);
  for (std::future<void>& other : others) other.get();
  pool.add(isa, texts, result);
  return result;
}

std::string assembly_of(const Kernel& kernel, Isa isa) {
  const Job job{&kernel, plan_vectors(kernel, isa), nullptr};
  return generate(std::array{&job}, isa, llvm::CodeGenFileType::AssemblyFile);
}

}  // namespace firesteel::cpu
