// Registers Arm's two back ends in ExecuTorch's runtime, and hands each call to the test.
#include <executorch/runtime/backend/interface.h>

#include <vector>

using namespace executorch::runtime;

extern "C" {
int (*run_delegate)(const void* blob, size_t size, int count, void** data, size_t* bytes) = nullptr;
}

struct TestBackend final : BackendInterface {
  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(BackendInitContext&, FreeableBuffer* blob,
                               ArrayRef<CompileSpec>) const override {
    return blob;
  }

  Error execute(BackendExecutionContext&, DelegateHandle* handle,
                Span<EValue*> args) const override {
    std::vector<void*> data;
    std::vector<size_t> bytes;
    for (auto* arg : args) {
      data.push_back(arg->toTensor().mutable_data_ptr());
      bytes.push_back(arg->toTensor().nbytes());
    }
    auto* blob = static_cast<FreeableBuffer*>(handle);
    int failed = run_delegate(blob->data(), blob->size(), args.size(), data.data(), bytes.data());
    return failed ? Error::Internal : Error::Ok;
  }
};

static TestBackend backend;
static auto ethos_u = register_backend({"EthosUBackend", &backend});
static auto vgf = register_backend({"VgfBackend", &backend});
