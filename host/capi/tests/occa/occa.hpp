// A test double of the few OCCA calls that memlane_occa.hpp makes, in any mode.
#ifndef TEST_OCCA_HPP
#define TEST_OCCA_HPP

#include <cstdint>
#include <stdexcept>
#include <string>

namespace occa {

using dim_t = int64_t;

struct memory {
    char *address = nullptr;
    dim_t bytes = 0;
};

struct stream {
    void *handle;

    void *unwrap() {
        if (!handle) throw std::logic_error("the host modes have no native stream");
        return &handle;
    }
};

struct json {
    int device_id;

    template <class T> T get(const std::string &key) const {
        if (key != "device_id") throw std::logic_error("there is no such property");
        return device_id;
    }
};

struct device {
    std::string name;
    json settings;
    stream current;
    int *wraps;

    const std::string &mode() const { return name; }
    const json &properties() const { return settings; }
    stream getStream() const { return current; }

    template <class T> memory wrapMemory(const T *address, dim_t bytes) {
        ++*wraps;
        memory wrapped;
        wrapped.address = static_cast<char *>(const_cast<T *>(address));
        wrapped.bytes = bytes;
        return wrapped;
    }
};

}  // namespace occa

#endif
