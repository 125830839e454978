use std::ptr;

pub unsafe trait Growable: Copy {
    const EMPTY: Self = {
        unsafe {
            let mut value: Self = std::mem::zeroed();
            (&raw mut value)
                .cast::<u64>()
                .write(size_of::<Self>() as u64);
            value
        }
    };

    #[inline]
    unsafe fn read_known(source: *const Self) -> Self {
        unsafe {
            let size = source.cast::<u64>().read() as usize;
            if size == size_of::<Self>() {
                return source.read();
            }
            let mut value = Self::EMPTY;
            copy_fields(
                source.cast(),
                (&raw mut value).cast(),
                size.min(size_of::<Self>()),
            );
            value
        }
    }

    #[inline]
    unsafe fn read_input(source: *const Self) -> Option<Self> {
        unsafe {
            let size = source.cast::<u64>().read() as usize;
            let unknown_is_zero =
                (size_of::<Self>()..size).all(|at| source.cast::<u8>().add(at).read() == 0);
            unknown_is_zero.then(|| Self::read_known(source))
        }
    }

    #[inline]
    unsafe fn write_output(&self, target: *mut Self) {
        unsafe {
            let size = (target.cast::<u64>().read() as usize).min(size_of::<Self>());
            copy_fields(ptr::from_ref(self).cast(), target.cast(), size);
        }
    }
}

unsafe fn copy_fields(source: *const u8, target: *mut u8, end: usize) {
    const START: usize = size_of::<u64>();
    if end > START {
        unsafe { ptr::copy_nonoverlapping(source.add(START), target.add(START), end - START) }
    }
}

macro_rules! growable {
    ($($name:ident),*) => {$(
        unsafe impl Growable for super::$name {}

        impl Default for super::$name {
            fn default() -> Self {
                Self::EMPTY
            }
        }
    )*};
}

growable!(
    HostTable,
    PluginTable,
    TransportTable,
    TransportInfo,
    EventTable,
    TransferParams
);
growable!(
    AtomicParams,
    MemoryTable,
    KindInfo,
    DeviceInfo,
    Allocation,
    Region
);
growable!(
    CopierTable,
    CopierInfo,
    CopyParams,
    SharingTable,
    SharingInfo
);
growable!(
    TagOffloadTable,
    TagInfo,
    TagCounters,
    TagSendParams,
    TagReceiveParams,
    TagMessage
);
