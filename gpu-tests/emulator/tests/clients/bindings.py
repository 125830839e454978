"""Drives the CUDA driver through NVIDIA's own Python bindings, and checks every byte."""

import ctypes

from cuda.bindings import driver as cu

SIZE = 4 << 20
HALF = SIZE // 2
DATA = (bytes(range(251)) * (SIZE // 251 + 1))[:SIZE]


def ok(result):
    code, *values = result
    assert code == cu.CUresult.CUDA_SUCCESS, cu.cuGetErrorName(code)
    return values[0] if len(values) == 1 else values


def download(address, size):
    data = bytearray(size)
    ok(cu.cuMemcpyDtoH(data, address, size))
    return data


def on_device_zero(location):
    location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = 0


def virtual_memory():
    """One range over two exportable allocations."""
    descriptor = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = descriptor
    on_device_zero(properties.location)
    base = int(ok(cu.cuMemAddressReserve(SIZE, 0, 0, 0)))
    for offset in (0, HALF):
        handle = ok(cu.cuMemCreate(HALF, properties, 0))
        assert int(ok(cu.cuMemExportToShareableHandle(handle, descriptor, 0))) > 2
        ok(cu.cuMemMap(base + offset, HALF, 0, handle, 0))
    access = cu.CUmemAccessDesc()
    on_device_zero(access.location)
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    ok(cu.cuMemSetAccess(base, SIZE, [access], 1))
    return base


def pool_memory(stream):
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    on_device_zero(properties.location)
    pool = ok(cu.cuMemPoolCreate(properties))
    return ok(cu.cuMemAllocFromPoolAsync(SIZE, pool, stream))


def check_copies(stream, pinned):
    attribute = cu.CUpointer_attribute
    questions = [
        attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED,
        attribute.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ]
    for address, managed in [
        (ok(cu.cuMemAlloc(SIZE)), False),
        (ok(cu.cuMemAllocManaged(SIZE, 1)), True),
        (pool_memory(stream), False),
        (virtual_memory(), False),
    ]:
        answers = ok(cu.cuPointerGetAttributes(3, questions, int(address) + 1))
        assert answers == [cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, managed, SIZE], answers
        ok(cu.cuMemcpyHtoDAsync(address, pinned, SIZE, stream))
        ok(cu.cuStreamSynchronize(stream))
        assert download(address, SIZE) == DATA


def check_strided_copy_behind_a_flag(stream, pinned):
    device, flag = ok(cu.cuMemAlloc(6)), ok(cu.cuMemHostAlloc(4, 2))
    word = ctypes.c_uint32.from_address(flag)
    word.value = 0
    wait = cu.CUstreamBatchMemOpParams()
    wait.operation = cu.CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WAIT_VALUE_32
    wait.waitValue.address = ok(cu.cuMemHostGetDevicePointer(flag, 0))
    wait.waitValue.value = 5
    wait.waitValue.flags = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ)
    ok(cu.cuStreamBatchMemOp(stream, 1, [wait], 0))

    copy = cu.CUDA_MEMCPY2D()
    copy.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_HOST
    copy.srcHost, copy.srcPitch, copy.srcXInBytes, copy.srcY = pinned, 10, 3, 1
    copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.dstDevice, copy.dstPitch = device, 2
    copy.WidthInBytes, copy.Height = 2, 3
    ok(cu.cuMemcpy2DAsync(copy, stream))
    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, stream))
    assert cu.cuEventQuery(event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY
    word.value = 5
    ok(cu.cuEventSynchronize(event))
    assert list(download(device, 6)) == [13, 14, 23, 24, 33, 34]


def main():
    assert cu.cuDeviceGetCount()[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    ok(cu.cuInit(0))
    device = ok(cu.cuDeviceGet(0))
    assert ok(cu.cuDeviceGetName(64, device)).startswith(b"Emulated")
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(device))))
    stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    pinned = ok(cu.cuMemAllocHost(SIZE))
    ctypes.memmove(pinned, DATA, SIZE)
    check_copies(stream, pinned)
    check_strided_copy_behind_a_flag(stream, pinned)
    ok(cu.cuDevicePrimaryCtxRelease(device))


main()
