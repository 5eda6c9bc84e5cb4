// The Python module `transformer_kernels._C`: picks an instruction set and releases the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "cpu/kernels.h"
#include "tensor_caster.h"
#ifdef TK_WITH_CUDA
#include "cuda/decode_attention.h"
#endif

namespace py = pybind11;

namespace tk {

// The build defines TK_INSTRUCTION_SETS(X) as X(name, whether this CPU runs it), best first,
// and TK_WHY_NO_CUDA as its reason for leaving out the CUDA kernel, which is empty if it did not.
#include "config.h"

#define TK_DECLARE(name, supported) \
  namespace name {                  \
  extern const CpuKernels kKernels; \
  }
TK_INSTRUCTION_SETS(TK_DECLARE)

namespace {

struct InstructionSet {
  std::string name;
  const CpuKernels* kernels;
};

std::vector<InstructionSet> supported;
const InstructionSet* active = nullptr;
py::handle get_num_threads;

// Touching fresh memory costs a page fault every 4 KB, several times a row kernel's own work.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + tensor.numel() * item_size(tensor.dtype)) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class Argument>
void prepare(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, Output>) prefer_huge_pages(argument);
}

// Kernels with their arguments bound, to be run again and again with no Python between them.
class Launches {
 public:
  template <class... Args>
  void add(void (*CpuKernels::*kernel)(int, Args...), const py::args& given) {
    if (given.size() != sizeof...(Args)) throw py::type_error("wrong number of arguments");
    size_t next = 0;
    const std::tuple<std::decay_t<Args>...> bound{given[next++].cast<std::decay_t<Args>>()...};
    owners_.push_back(given);
    launches_.push_back([kernel, bound](int threads) {
      std::apply([&](const auto&... args) { (active->kernels->*kernel)(threads, args...); }, bound);
    });
  }

  void run() const {
    const int threads = get_num_threads().cast<int>();
    py::gil_scoped_release released;
    for (const auto& launch : launches_) launch(threads);
  }

 private:
  std::vector<py::object> owners_;  // of the memory, sizes and strides that the launches borrow
  std::vector<std::function<void(int)>> launches_;
};

template <class... Args>
void bind(py::module_& module, py::class_<Launches>& launches, const char* name,
          void (*CpuKernels::*kernel)(int, Args...)) {
  launches.def(name, [kernel](Launches& list, const py::args& args) { list.add(kernel, args); });
  module.def(name, [kernel](Args... args) {
    const auto run = active->kernels->*kernel;
    const int threads = get_num_threads().cast<int>();
    py::gil_scoped_release released;
    (prepare(args), ...);
    run(threads, args...);
  });
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& candidate : supported) {
    if (candidate.name != name) continue;
    active = &candidate;
    return;
  }
  throw ArgumentError("this CPU does not run the instruction set '" + name + "'");
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& candidate : supported) names.push_back(candidate.name);
  return names;
}

}  // namespace
}  // namespace tk

PYBIND11_MODULE(_C, module) {
  using namespace tk;
#define TK_DETECT(name, runs_here) \
  if (runs_here) supported.push_back({#name, &name::kKernels});
  TK_INSTRUCTION_SETS(TK_DETECT)
  if (supported.empty()) throw py::import_error("this CPU has neither AVX2 nor NEON");
  active = &supported.front();

  const py::module_ torch = py::module_::import("torch");
  dlpack::connect(torch);
  get_num_threads = py::object(torch.attr("get_num_threads")).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const ArgumentError& error) {
      py::set_error(py::module_::import("transformer_kernels.errors").attr("ArgumentError"),
                    error.what());
    }
  });

  py::class_<Launches> launches(module, "Launches", py::module_local());
  launches.def(py::init()).def("run", &Launches::run);
#define TK_BIND(Type, name) bind(module, launches, #name, &CpuKernels::name);
  TK_CPU_KERNELS(TK_BIND)
#ifdef __x86_64__
  module.attr("is_amd") = bool(__builtin_cpu_is("amd"));
#else
  module.attr("is_amd") = false;
#endif
  module.def("prefer_huge_pages", prefer_huge_pages);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return active->name; });
  module.def("use_instruction_set", use_instruction_set);

#ifndef TK_WITH_CUDA
  module.attr("why_built_without_cuda") = TK_WHY_NO_CUDA;
#else
  module.def("why_no_cuda_decode", cuda::why_no_decode);
  module.def("cuda_decode_attention",
             [](const Tensor& out, const Tensor& partials, const Decode& call) {
               void* stream = nullptr;
               if (dlpack::api->current_work_stream(kDLCUDA, out.device, &stream) != 0) {
                 throw py::error_already_set();
               }
               py::gil_scoped_release released;
               cuda::decode_attention(out, partials, call, stream);
             });
#endif
}
