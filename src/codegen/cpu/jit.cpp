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
#include <llvm/TargetParser/Host.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>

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

/// The vectors are explicit, so all that is left to LLVM's IR passes is to share and hoist.
std::string generate(std::span<const NamedKernel> kernels, Isa isa, llvm::CodeGenFileType file_type) {
  const std::unique_ptr<llvm::TargetMachine> target = make_target(isa);
  llvm::LLVMContext context;
  llvm::Module module("firesteel", context);
  module.setDataLayout(target->createDataLayout());
  module.setTargetTriple(target->getTargetTriple());
  for (const auto& [kernel, name] : kernels) {
    const llvm::Function* function = emit_kernel(module, name, *kernel, plan_vectors(*kernel, isa), isa);
    std::string problem;
    llvm::raw_string_ostream report(problem);
    if (llvm::verifyFunction(*function, &report))
      fail("the code for this kernel is malformed: ", problem, *kernel);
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

std::vector<Stream> streams_of(const Kernel& epilogue) {
  std::vector<Stream> streams;
  const auto add = [&](int buffer, const Expr& offset) {
    const Expr batch = offset.slope(epilogue.rows[0]).value_or(0);
    const Expr row = offset.slope(epilogue.rows[1]).value_or(0);
    const Expr rest = offset - dot(Sizes{batch, row, 1}, epilogue.rows);
    const auto is_fixed = [](const Expr& expr) {
      return !expr.uses(AtomKind::Index) && !expr.uses(AtomKind::Data);
    };
    if (row != 0 && std::ranges::all_of(Sizes{batch, row, rest}, is_fixed) &&
        std::ranges::count(streams, buffer, &Stream::buffer) == 0)
      streams.push_back({buffer, epilogue.buffers[buffer].dtype,
                         epilogue.buffers[buffer].role == KernelBuffer::Role::Written, rest, batch, row});
  };
  for (const Stage& stage : epilogue.stages) {
    add(stage.buffer, stage.offset);
    for (const Instruction& load : stage.body) {
      if (load.kind == Instruction::Kind::Load && load.mask == kNone) add(load.target, load.expr);
    }
  }
  return streams;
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

}  // namespace

std::string Jit::identity() const {
  std::vector<std::string> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures()) {
    if (feature.second) features.push_back(feature.first().str());
  }
  std::ranges::sort(features);
  return concat("cpu ", llvm::sys::getHostCPUName().str(), ", ", native_lanes(isa_), " lanes, ",
                join(features));
}

std::string Jit::compile(std::span<const NamedKernel> kernels) const {
  return generate(kernels, isa_, llvm::CodeGenFileType::ObjectFile);
}

std::shared_ptr<void> Jit::load(const std::string& object) const {
  return std::make_shared<LoadedCode>(object, isa_);
}

std::string Jit::essence(const Kernel& kernel) const {
  const VectorPlan plan = plan_vectors(kernel, isa_);
  return concat(kernel, "units ", plan.unit_counts(), ", scratch ", scratch_layout(kernel, plan).back(),
                '\n');
}

std::shared_ptr<const LoadedKernel> Jit::bind(const NamedKernel& named, std::shared_ptr<void> code) const {
  const Kernel& kernel = *named.kernel;
  const VectorPlan plan = plan_vectors(kernel, isa_);
  const orc::ExecutorAddr address = static_cast<LoadedCode*>(code.get())->find(named.name);
  const auto compiled = std::make_shared<CompiledKernel>();
  compiled->code = std::move(code);
  compiled->units = product(plan.unit_counts());
  compiled->cycles = estimate_cycles(kernel, plan, isa_);
  compiled->scratch_bytes = scratch_layout(kernel, plan).back();
  if (kernel.is_epilogue) {
    compiled->epilogue = address.toPtr<EpilogueFunction>();
    compiled->streams = streams_of(kernel);
  } else {
    compiled->rows = address.toPtr<RowsFunction>();
  }
  return compiled;
}

std::string Jit::listing(const NamedKernel& kernel) const {
  return generate(std::array{kernel}, isa_, llvm::CodeGenFileType::AssemblyFile);
}

}  // namespace firesteel::cpu
