//! libfabric's tables of functions. Its headers call most entries without looking, so none is null.

/// The address of an `extern "C"` function.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Call(pub *const ());

// SAFETY: it points to code.
unsafe impl Sync for Call {}

/// It fits every entry that returns an integer, since C callers clear away their own arguments.
extern "C" fn unsupported() -> isize {
    -super::FI_ENOSYS as isize
}

macro_rules! tables {
    ($($name:ident { $($entry:ident)* })*) => {
        super::c_structs! { $($name { size: usize, $($entry: Call),* })* }

        $(impl $name {
            /// Every entry answers `-FI_ENOSYS`.
            #[allow(dead_code)]
            pub const NONE: Self = Self {
                size: size_of::<Self>(),
                $($entry: Call(unsupported as _)),*
            };
        })*
    };
}

/// `table!(fi_ops { close: function })`. The entries that are left out are not supported.
macro_rules! table {
    ($name:ident { $($entry:ident: $function:expr),* $(,)? }) => {
        &const {
            #[allow(clippy::needless_update)]
            $name { $($entry: $crate::sys::Call($function as _),)* ..$name::NONE }
        }
    };
}
pub(crate) use table;

tables! {
    fi_ops { close bind control ops_open }
    fi_ops_fabric { domain passive_ep eq_open wait_open trywait }
    fi_ops_domain {
        av_open cq_open endpoint scalable_ep cntr_open poll_open stx_ctx srx_ctx query_atomic
        query_collective
    }
    fi_ops_mr { reg regv regattr }
    fi_ops_av { insert insertsvc insertsym remove lookup straddr av_set }
    fi_ops_eq { read readerr write sread strerror }
    fi_ops_cq { read readfrom readerr sread sreadfrom signal strerror }
    fi_ops_cntr { read readerr add set wait adderr seterr }
    fi_ops_ep { cancel getopt setopt tx_ctx rx_ctx rx_size_left tx_size_left }
    fi_ops_cm { setname getname getpeer connect listen accept reject shutdown join }
    fi_ops_msg { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    fi_ops_tagged { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    fi_ops_rma { read readv readmsg write writev writemsg inject writedata injectdata }
    fi_ops_atomic {
        write writev writemsg inject readwrite readwritev readwritemsg compwrite compwritev
        compwritemsg writevalid readwritevalid compwritevalid
    }
    fi_ops_collective {
        barrier broadcast alltoall allreduce allgather reduce_scatter reduce scatter gather msg
    }
}
