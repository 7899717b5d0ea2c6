// State that every thread's calls share. Neither class holds its lock while foreign code runs.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

namespace sdpa_rocm {

template <typename Key, typename Value>
class SharedCache {
 public:
  struct Entry {
    std::shared_ptr<const Value> value;
    bool is_new;
  };

  std::shared_ptr<const Value> find(const Key& key) {
    const std::shared_lock lock(mutex_);
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : found->second;
  }

  // `make` may take the GIL and compile for seconds. Threads that miss together each make a
  // value; the first to finish is kept and the others are dropped.
  template <typename Make>
  Entry get(const Key& key, Make make) {
    if (auto found = find(key)) return {std::move(found), false};
    const auto made = std::make_shared<const Value>(make());
    const std::unique_lock lock(mutex_);
    const auto [entry, is_new] = values_.try_emplace(key, made);
    return {entry->second, is_new};
  }

  void clear() {
    decltype(values_) dropped;
    const std::unique_lock lock(mutex_);
    dropped.swap(values_);
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, std::shared_ptr<const Value>> values_;
};

template <typename Value>
class Replaceable {
 public:
  Value get() {
    const std::lock_guard lock(mutex_);
    return value_;
  }

  void set(Value value) {
    const std::lock_guard lock(mutex_);
    value_ = std::move(value);
  }

 private:
  std::mutex mutex_;
  Value value_;
};

}  // namespace sdpa_rocm
