#include "base/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/fail.hpp"

namespace nibble {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int get() const { return number_; }

 private:
  int number_;
};

bool write_all(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a named pipe from blocking until it is refused below.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail("cannot open {}: {}", path.string(), last_error());
  if (!S_ISREG(status.st_mode)) fail("cannot open {}: it is not a regular file", path.string());
  size_ = static_cast<std::size_t>(status.st_size);
  if (size_ == 0) return;
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data_ != MAP_FAILED) return;
  const bool lacks_memory = errno == ENOMEM;
  const std::string message = fmt::format("cannot map the {} bytes of {}: {}", size_, path.string(), last_error());
  if (lacks_memory) throw OutOfMemory(message);
  throw Error(message);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

std::string read_file(const std::filesystem::path& path) { return std::string(MappedFile(path).bytes()); }

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  static std::atomic<unsigned> serial;
  std::error_code ignored;  // Opening the file reports the same cause.
  std::filesystem::create_directories(path.parent_path(), ignored);
  // Renaming over a device or a link, such as /dev/stdout, would replace it.
  const auto status = std::filesystem::symlink_status(path, ignored);
  const bool in_place = exists(status) && !is_regular_file(status);
  const auto target = in_place ? path : path.parent_path() / fmt::format(".nibble-{}-{}.tmp", getpid(), serial++);
  const Descriptor file(open(target.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (file.get() >= 0 && write_all(file, bytes) && (in_place || std::rename(target.c_str(), path.c_str()) == 0)) return;
  const std::string cause = last_error();
  if (!in_place) std::filesystem::remove(target, ignored);
  fail("cannot write {}: {}", path.string(), cause);
}

std::string safe_file_name(std::string_view name) {
  constexpr std::size_t longest = 200;
  std::size_t length = std::min(name.size(), longest);
  while (length < name.size() && length > 0 && (name[length] & 0xc0) == 0x80) --length;  // Keep UTF-8 sequences whole.
  std::string result(name.substr(0, length));
  for (char& c : result) {
    if (c == '/' || c == '\\' || static_cast<unsigned char>(c) < ' ') c = '_';
  }
  return result.find_first_not_of('.') == std::string::npos ? "_" + result : result;
}

}  // namespace nibble
