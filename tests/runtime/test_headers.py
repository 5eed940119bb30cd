"""The launcher declares the structs that it shares with DLPack and XLA. Here they meet the frameworks' own headers."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "src/smalti/runtime/native"

DLPACK = {
    "DlTensor DLTensor": "data device_type=device.device_type device_id=device.device_id rank=ndim code=dtype.code"
    " bits=dtype.bits lanes=dtype.lanes shape strides byte_offset",
    "DlVersionedTensor DLManagedTensorVersioned": "major=version.major manager=manager_ctx deleter flags"
    " tensor=dl_tensor",
    "DlExchange DLPackExchangeAPI": "major=header.version.major borrow=dltensor_from_py_object_no_sync"
    " current_stream=current_work_stream",
}
DLPACK_NUMBERS = "DL_CPU=kDLCPU DL_CUDA=kDLCUDA DL_CUDA_HOST=kDLCUDAHost DL_CUDA_MANAGED=kDLCUDAManaged"

XLA = {
    "XlaVersion XLA_FFI_Api_Version": "major=major_version minor=minor_version",
    "XlaMetadata XLA_FFI_Metadata": "version=api_version traits",
    "XlaExtension XLA_FFI_Metadata_Extension": "type=extension_base.type metadata",
    "XlaBuffer XLA_FFI_Buffer": "data rank shape=dims",
    "XlaBuffers XLA_FFI_Args": "count=size items=args",
    "XlaBuffers XLA_FFI_Rets": "count=size items=rets",
    "XlaArray XLA_FFI_Array": "count=size items=data",
    "XlaAttributes XLA_FFI_Attrs": "count=size types items=attrs",
    "XlaErrorCreate XLA_FFI_Error_Create_Args": "message code=errc",
    "XlaErrorDestroy XLA_FFI_Error_Destroy_Args": "error",
    "XlaStreamGet XLA_FFI_Stream_Get_Args": "context=ctx stream",
    "XlaOrdinalGet XLA_FFI_DeviceOrdinal_Get_Args": "context=ctx ordinal=device_ordinal",
    "XlaAllocate XLA_FFI_DeviceMemory_Allocate_Args": "context=ctx bytes=size alignment data",
    "XlaFree XLA_FFI_DeviceMemory_Free_Args": "context=ctx bytes=size data",
    "XlaApi XLA_FFI_Api": "create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy"
    " get_stream=XLA_FFI_Stream_Get allocate=XLA_FFI_DeviceMemory_Allocate free=XLA_FFI_DeviceMemory_Free"
    " get_ordinal=XLA_FFI_DeviceOrdinal_Get",
    "XlaFrame XLA_FFI_CallFrame": "extensions=extension_start api context=ctx stage operands=args results=rets"
    " attributes=attrs",
}
XLA_NUMBERS = (
    "XLA_MAJOR=XLA_FFI_API_MAJOR XLA_METADATA=XLA_FFI_Extension_Metadata XLA_EXECUTE=XLA_FFI_ExecutionStage_EXECUTE"
    " XLA_ARRAY=XLA_FFI_AttrType_ARRAY XLA_INVALID_ARGUMENT=XLA_FFI_Error_Code_INVALID_ARGUMENT"
    " XLA_FITS_COMMAND_BUFFERS=XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE"
)


def pairs(text):
    """Our name and theirs, which is the same unless it follows an equals sign."""
    return [(word.split("=")[0], word.split("=")[-1]) for word in text.split()]


@pytest.mark.parametrize(
    ("ours", "package", "theirs", "structs", "numbers"),
    [
        ("dlpack.h", "torch", "include/ATen/dlpack.h", DLPACK, DLPACK_NUMBERS),
        ("xla.h", "jaxlib", "include/xla/ffi/api/c_api.h", XLA, XLA_NUMBERS),
    ],
    ids=["DLPack", "XLA"],
)
def test_offsets_and_numbers_agree(ours, package, theirs, structs, numbers):
    header = Path(importlib.util.find_spec(package).origin).parent / theirs
    claims = [f"(int){mine} == (int){other}" for mine, other in pairs(numbers)]
    for names, fields in structs.items():
        left, right = names.split()
        for mine, other in pairs(fields):
            claims.append(f"offsetof({left}, {mine}) == offsetof({right}, {other})")
            claims.append(f"sizeof(({left} *)0)->{mine} == sizeof(({right} *)0)->{other}")
    lines = [f'#include "{NATIVE / ours}"', f'#include "{header}"', *(f'_Static_assert({c}, "{c}");' for c in claims)]
    subprocess.run(["cc", "-fsyntax-only", "-x", "c", "-"], input="\n".join(lines), text=True, check=True)
