// Memlane's halo plans with OCCA's memory and streams, for the Serial, OpenMP, CUDA and HIP modes.
// All of it is in this header, so Memlane itself links no OCCA. It needs OCCA 1.5 or later.
#ifndef MEMLANE_OCCA_HPP
#define MEMLANE_OCCA_HPP

#include <algorithm>
#include <memory>
#include <occa.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "memlane.h"

namespace memlane {

// A call that failed. `what()` is the cause in words.
class error : public std::runtime_error {
  public:
    error(memlane_status_t code, const std::string &cause) : std::runtime_error(cause), status(code) {}

    memlane_status_t status;
};

// Throws unless a call of the C API has succeeded.
inline void require(memlane_status_t status) {
    if (status < 0) throw error(status, memlane_last_error());
}

// A halo plan whose buffers lie in a device's memory. Each round: pack `send_buffer(item_size)`,
// `start()`, compute, and unpack what `wait()` returns. See memlane_halo_create() for the rest.
class occa_halo {
  public:
    using segments = std::vector<memlane_halo_segment_t>;

    occa_halo(memlane_group_t *group, occa::device device, const segments &sends, const segments &receives,
              size_t item_size = 0)
        : device_(device), send_(sends), receive_(receives) {
        const std::string mode = device_.mode();
        memlane_alloc_params_t memory = {};
        memory.size = sizeof memory;
        on_host_ = mode == "Serial" || mode == "OpenMP";
        if (mode == "CUDA" || mode == "HIP") {
            memory.flags = MEMLANE_ALLOC_ON_DEVICE;
            memory.kind = mode == "CUDA" ? "cuda" : "rocm";
            memory.device = static_cast<uint64_t>(device_.properties().get<int>("device_id"));
        } else if (!on_host_) {
            throw error(MEMLANE_ERROR_UNSUPPORTED,
                        "Memlane cannot use OCCA's mode " + mode + ", only Serial, OpenMP, CUDA and HIP");
        }
        memlane_halo_params_t params = {};
        params.size = sizeof params;
        params.item_size = item_size;
        params.memory = &memory;
        memlane_halo_t *made = nullptr;
        require(memlane_halo_create(group, sends.data(), sends.size(), receives.data(), receives.size(), &params, &made));
        halo_.reset(made);
    }

    // The buffer to pack for the next round. It may be longer than the round's items.
    occa::memory send_buffer(size_t item_size) {
        void *buffer = nullptr;
        require(memlane_halo_send_buffer(get(), item_size, &buffer));
        item_size_ = item_size;
        largest_ = std::max(largest_, item_size);
        return send_.wrap(device_, buffer, largest_);
    }

    // Starts the round after the work that is in the stream, or else in the device's current one.
    void start(occa::stream stream) { require(memlane_halo_start(get(), item_size_, native(stream))); }
    void start() { start(device_.getStream()); }

    // Ends the round. Kernels that are launched on the stream afterwards can read the result, until
    // the next round starts.
    occa::memory wait(occa::stream stream) {
        const void *buffer = nullptr;
        require(memlane_halo_wait(get(), native(stream)));
        require(memlane_halo_receive_buffer(get(), &buffer));
        return receive_.wrap(device_, buffer, largest_);
    }
    occa::memory wait() { return wait(device_.getStream()); }

    // Throws if the plan has failed. Call it after the stream has finished, before trusting results.
    void check() { require(memlane_halo_check(get())); }

    // The plan, for the calls of the C API.
    memlane_halo_t *get() const { return halo_.get(); }

  private:
    // Wrapping memory is slow, and a buffer has only two addresses until it grows.
    class wrappers {
      public:
        explicit wrappers(const segments &list) {
            for (const memlane_halo_segment_t &segment : list) items_ += segment.count;
        }

        occa::memory wrap(occa::device &device, const void *address, size_t item_size) {
            for (const entry &known : entries_)
                if (known.address == address && known.item_size == item_size) return known.memory;
            entries_[1] = entries_[0];
            entries_[0].memory = device.wrapMemory<void>(address, static_cast<occa::dim_t>(items_ * item_size));
            entries_[0].address = address;
            entries_[0].item_size = item_size;
            return entries_[0].memory;
        }

      private:
        struct entry {
            const void *address = nullptr;
            size_t item_size = 0;
            occa::memory memory;
        } entries_[2];
        size_t items_ = 0;
    };

    struct destroyer {
        void operator()(memlane_halo_t *halo) const { memlane_halo_destroy(halo); }
    };

    // OCCA gives a pointer to the vendor's handle, and has none in its host modes.
    void *native(occa::stream &stream) const { return on_host_ ? nullptr : *static_cast<void **>(stream.unwrap()); }

    // The device outlives the plan, which uses its streams until it is destroyed.
    occa::device device_;
    std::unique_ptr<memlane_halo_t, destroyer> halo_;
    wrappers send_, receive_;
    size_t item_size_ = 0, largest_ = 0;
    bool on_host_ = true;
};

}  // namespace memlane

#endif
