// Serves kernel calls over standard input and output. `__init__.py` is the other end.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <tuple>
#include <vector>

#ifdef TK_ISA
#include "cpu/kernels.h"
#else
#include "cuda/decode_attention.h"
#endif

namespace {

using namespace tk;

void receive(void* to, size_t bytes) {
  if (bytes > 0 && std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

struct Request {
  // Each is exactly as large as torch's, so that a sanitizer sees any overrun.
  std::vector<std::vector<char>> storages;
  std::deque<std::vector<int64_t>> layouts;
  std::deque<std::string> strings;

  template <class T>
  T read() {
    if constexpr (std::is_base_of_v<Tensor, T>) {
      return T{tensor()};
    } else if constexpr (std::is_same_v<T, std::string_view>) {
      std::string& text = strings.emplace_back(read<int64_t>(), ' ');
      receive(text.data(), text.size());
      return text;
    } else if constexpr (std::is_same_v<T, Attention>) {
      return {tensor(),        tensor(),        tensor(),      tensor(),        tensor(),
              tensor(),        tensor(),        tensor(),      tensor(),        tensor(),
              read<int64_t>(), read<int64_t>(), read<float>(), read<int64_t>(), read<int64_t>(),
              read<bool>(),    read<double>(),  read<float>()};
    } else if constexpr (std::is_same_v<T, Decode>) {
      return {tensor(),      tensor(),        tensor(),        tensor(),    tensor(), tensor(),
              tensor(),      tensor(),        tensor(),        tensor(),    tensor(), read<float>(),
              read<float>(), read<int64_t>(), read<int64_t>(), read<bool>()};
    } else {
      std::conditional_t<std::is_floating_point_v<T>, double, int64_t> number;
      receive(&number, sizeof number);
      return number;
    }
  }

  Tensor tensor() {
    const int ndim = read<int>();
    if (ndim < 0) return {};
    const DType dtype = DType(read<int>());
    char* const base = storages[read<int64_t>()].data();
    const int64_t offset = read<int64_t>() * item_size(dtype);
    std::vector<int64_t>& layout = layouts.emplace_back(2 * ndim);
    receive(layout.data(), layout.size() * sizeof(int64_t));
    return {base ? base + offset : base, dtype, ndim, 0, layout.data(), layout.data() + ndim};
  }

  template <class... Args>
  void call(void (*kernel)(int, Args...)) {
    constexpr int kThreads = 3;  // an odd count, so that work divides unevenly
    std::apply(kernel,
               std::tuple<int, std::decay_t<Args>...>{kThreads, read<std::decay_t<Args>>()...});
  }

  void run() {
    [[maybe_unused]] const std::string_view name = read<std::string_view>();
#ifdef TK_ISA
#define TK_CALL(Type, kernel) \
  if (name == #kernel) return call(TK_ISA::kernel);
    TK_CPU_KERNELS(TK_CALL)
    std::abort();
#else
    const Tensor out = tensor(), partials = tensor();
    cuda::decode_attention(out, partials, read<Decode>(), nullptr);
#endif
  }
};

}  // namespace

int main() {
  while (true) {
    Request request;
    request.storages.resize(request.read<int64_t>());
    for (std::vector<char>& storage : request.storages) {
      storage.resize(request.read<int64_t>());
      receive(storage.data(), storage.size());
    }
    int64_t status = 0;
    std::string message;
    try {
      request.run();
    } catch (const std::exception& error) {
      status = dynamic_cast<const ArgumentError*>(&error)       ? 1
               : dynamic_cast<const std::out_of_range*>(&error) ? 2
                                                                : 3;
      message = error.what();
    }
    const int64_t header[] = {status, int64_t(message.size())};
    std::fwrite(header, 1, sizeof header, stdout);
    std::fputs(message.c_str(), stdout);
    for (const std::vector<char>& storage : request.storages) {
      if (!storage.empty()) std::fwrite(storage.data(), 1, storage.size(), stdout);
    }
    std::fflush(stdout);
  }
}
