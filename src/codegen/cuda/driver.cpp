#include "codegen/cuda/driver.h"

#include <dlfcn.h>

#include <mutex>

#include "support/errors.h"

namespace firesteel::cuda {
namespace {

struct Paths {
  std::mutex mutex;
  std::string driver;
  std::string nvrtc;
};

Paths& paths() {
  static Paths paths;
  return paths;
}

class Library {
 public:
  explicit Library(std::string Paths::* which) {
    const std::scoped_lock lock(paths().mutex);
    path_ = paths().*which;
    handle_ = dlopen(path_.c_str(), RTLD_LAZY);
    if (handle_ == nullptr) fail("compiling for CUDA needs ", path_, ", which cannot be loaded: ", dlerror());
  }

  template <class Function>
  void find(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    ensure(function != nullptr, path_, " has no ", symbol, ". CUDA 12 or later is needed");
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace

void set_libraries(const std::string& driver, const std::string& nvrtc) {
  const std::scoped_lock lock(paths().mutex);
  paths().driver = driver;
  paths().nvrtc = nvrtc;
}

#define FIRESTEEL_FIND(name, symbol, ...) library.find(functions.name, #symbol);

const Driver& driver() {
  static const Driver kDriver = [] {
    const Library library(&Paths::driver);
    Driver functions{};
    FIRESTEEL_DRIVER_FUNCTIONS(FIRESTEEL_FIND)
    return functions;
  }();
  return kDriver;
}

const Nvrtc& nvrtc() {
  static const Nvrtc kNvrtc = [] {
    const Library library(&Paths::nvrtc);
    Nvrtc functions{};
    FIRESTEEL_NVRTC_FUNCTIONS(FIRESTEEL_FIND)
    return functions;
  }();
  return kNvrtc;
}

void succeed(int status) {
  if (status == 0) return;
  const char* text = "unknown error";
  driver().error_string(status, &text);
  throw DriverError(concat("CUDA error: ", text));
}

void ensure_context(int device) {
  Handle context = nullptr;
  succeed(driver().current_context(&context));
  if (context != nullptr) return;
  succeed(driver().primary_context(&context, device));
  succeed(driver().set_context(context));
}

}  // namespace firesteel::cuda
