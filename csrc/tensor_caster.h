// Lets pybind11 pass torch tensors without linking libtorch, so one binary serves every torch
// version. Torch publishes a C function table, DLPack's exchange API, that describes a tensor.
#pragma once

#include <pybind11/pybind11.h>

#include "tensor.h"
#include "third_party/dlpack/dlpack.h"

namespace tk::dlpack {

inline const DLPackExchangeAPI* api = nullptr;
inline PyTypeObject* tensor_type = nullptr;

inline void connect(const pybind11::module_& torch) {
  pybind11::object type = torch.attr("Tensor");
  pybind11::capsule capsule = type.attr("__dlpack_c_exchange_api__");
  api = capsule.get_pointer<DLPackExchangeAPI>();
  if (api->header.version.major != DLPACK_MAJOR_VERSION || !api->dltensor_from_py_object_no_sync)
    throw pybind11::import_error("torch has a DLPack interface that this build cannot use");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

inline DType dtype_of(const DLTensor& tensor) {
  const int code = tensor.dtype.code, bits = tensor.dtype.bits;
  if (code == kDLFloat && bits == 32) return DType::kFloat32;
  if (code == kDLBfloat && bits == 16) return DType::kBFloat16;
  if (code == kDLFloat && bits == 16) return DType::kFloat16;
  if (code == kDLBool) return DType::kBool;
  if (code == kDLInt && bits == 32) return DType::kInt32;
  if (code == kDLInt && bits == 64) return DType::kInt64;
  if (code == kDLUInt && bits == 8) return DType::kUInt8;
  refuse_dtype();
}

// A storage resized to nothing, as FSDP leaves it, has a null base to which torch adds the offset.
inline bool is_freed(pybind11::handle object, const Tensor& tensor) {
  const int64_t address = reinterpret_cast<intptr_t>(tensor.data);
  if (address >> 38) return false;  // no offset is this large, which saves nearly all calls asking
  return address == 0 ||
         address == object.attr("storage_offset")().cast<int64_t>() * item_size(tensor.dtype);
}

inline Tensor view(pybind11::handle object) {
  if (object.is_none()) return {};
  if (!PyObject_TypeCheck(object.ptr(), tensor_type)) throw pybind11::type_error("not a tensor");
  DLTensor found;
  if (api->dltensor_from_py_object_no_sync(object.ptr(), &found) != 0)
    throw pybind11::error_already_set();
  const Tensor tensor{static_cast<char*>(found.data) + found.byte_offset,
                      dtype_of(found),
                      found.ndim,
                      found.device.device_type == kDLCPU ? -1 : found.device.device_id,
                      found.shape,
                      found.strides};
  if (tensor.numel() > 0 && is_freed(object, tensor))
    throw ArgumentError("a tensor's storage has been freed");
  return tensor;
}

// Reads the fields of a named tuple in order.
class Fields {
 public:
  explicit Fields(pybind11::handle tuple) : tuple_(tuple.cast<pybind11::tuple>()) {}
  Tensor tensor() { return view(tuple_[next_++]); }
  template <class T>
  T scalar() {
    return tuple_[next_++].cast<T>();
  }

 private:
  pybind11::tuple tuple_;
  size_t next_ = 0;
};

}  // namespace tk::dlpack

namespace pybind11::detail {

template <class T>
struct type_caster<T, enable_if_t<std::is_base_of_v<tk::Tensor, T>>> {
  PYBIND11_TYPE_CASTER(T, const_name("torch.Tensor | None"));
  bool load(handle source, bool) {
    value = {tk::dlpack::view(source)};
    return true;
  }
};

template <>
struct type_caster<tk::Attention> {
  PYBIND11_TYPE_CASTER(tk::Attention, const_name("Attention"));
  bool load(handle source, bool) {
    tk::dlpack::Fields f(source);
    value = {f.tensor(),         f.tensor(),          f.tensor(),          f.tensor(),
             f.tensor(),         f.tensor(),          f.tensor(),          f.tensor(),
             f.tensor(),         f.tensor(),          f.scalar<int64_t>(), f.scalar<int64_t>(),
             f.scalar<float>(),  f.scalar<int64_t>(), f.scalar<int64_t>(), f.scalar<bool>(),
             f.scalar<double>(), f.scalar<float>()};
    return true;
  }
};

template <>
struct type_caster<tk::Decode> {
  PYBIND11_TYPE_CASTER(tk::Decode, const_name("Decode"));
  bool load(handle source, bool) {
    tk::dlpack::Fields f(source);
    value = {f.tensor(),        f.tensor(),          f.tensor(),          f.tensor(),
             f.tensor(),        f.tensor(),          f.tensor(),          f.tensor(),
             f.tensor(),        f.tensor(),          f.tensor(),          f.scalar<float>(),
             f.scalar<float>(), f.scalar<int64_t>(), f.scalar<int64_t>(), f.scalar<bool>()};
    return true;
  }
};

}  // namespace pybind11::detail
