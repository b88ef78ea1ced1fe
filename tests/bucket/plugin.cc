// A TensorFlow file system for bucket://NAME/OBJECT, kept in $MOCK_BUCKETS/NAME on local disk.
// __init__.py lists its rules, and says what the files beside the objects are for.

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <mutex>
#include <string>
#include <vector>

#include "tensorflow/c/experimental/filesystem/filesystem_interface.h"

namespace {

using std::string;

size_t ReadAhead() {
  const char* given = getenv("GCS_READ_CACHE_BLOCK_SIZE_MB");
  return size_t(given ? atoi(given) : 64) << 20;
}

double Seconds(timespec time) { return time.tv_sec + time.tv_nsec / 1e9; }

double Now() {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return Seconds(now);
}

void Ok(TF_Status* status) { TF_SetStatus(status, TF_OK, ""); }

std::vector<string> Names(const string& folder) {
  std::vector<string> names;
  if (DIR* listing = opendir(folder.c_str())) {
    while (dirent* entry = readdir(listing)) {
      if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..")) names.push_back(entry->d_name);
    }
    closedir(listing);
  }
  return names;
}

void MakeFolders(const string& path) {
  for (size_t end = 1; (end = path.find('/', end)) != string::npos; ++end) {
    mkdir(path.substr(0, end).c_str(), 0777);
  }
}

struct Object {
  string home, name;

  explicit Object(const char* uri) {
    string rest = string(uri).substr(strlen("bucket://")) + "/";
    size_t slash = rest.find('/');
    home = string(getenv("MOCK_BUCKETS")) + "/" + rest.substr(0, slash);
    name = rest.substr(slash + 1);
    while (!name.empty() && name.back() == '/') name.pop_back();
  }

  string Path() const { return home + "/objects/" + name; }

  string Scratch() const {
    return home + "/uploads/" + std::to_string(syscall(SYS_gettid)) + "-" + std::to_string(Now());
  }

  void Log(const char* kind, size_t bytes = 0) const {
    int log = open((home + "/requests").c_str(), O_WRONLY | O_APPEND);
    string line = std::to_string(getpid()) + "\t" + std::to_string(syscall(SYS_gettid)) + "\t" +
                  kind + "\t" + std::to_string(bytes) + "\t" + name + "\n";
    if (write(log, line.data(), line.size()) < 0) perror("bucket");
    close(log);
  }

  bool Fail(TF_Status* status, TF_Code code, const string& why) const {
    TF_SetStatus(status, code, (why + " for " + name).c_str());
    return false;
  }

  // Waits for the latency, and returns whether the request gets through.
  bool Request(const char* kind, TF_Status* status) const {
    double latency = 0, failure_rate = 0;
    FILE* rules = fopen((home + "/rules").c_str(), "r");
    if (!rules) return Fail(status, TF_NOT_FOUND, "There is no bucket");
    if (fscanf(rules, "%lf %lf", &latency, &failure_rate) != 2) perror("bucket");
    fclose(rules);
    usleep(latency * 1e6);
    uint32_t random = 0;
    int code = getentropy(&random, sizeof random) || random >= failure_rate * 0x1p32 ? 0 : TF_ABORTED;
    for (const string& fault : Names(home + "/faults")) {
      char faulty_kind[16], pattern[200];
      int faulty_code, lasts;
      if (code || sscanf(fault.c_str(), "%15s %d %d %199s", faulty_kind, &faulty_code, &lasts,
                         pattern) != 4) continue;
      if (strcmp(faulty_kind, kind) || (name + "$").find(pattern) == string::npos) continue;
      // Only one process can remove the file, so each fault strikes once.
      if (lasts || !unlink((home + "/faults/" + fault).c_str())) code = faulty_code;
    }
    if (code) {
      Log("failed");
      return Fail(status, TF_Code(code), code == TF_PERMISSION_DENIED ? "HTTP 403" : "HTTP 503");
    }
    Ok(status);
    return true;
  }

  // Makes a finished upload the object, all at once, and no sooner than a second after the last.
  void Publish(const string& scratch) const {
    struct stat last;
    if (!stat(Path().c_str(), &last) && Now() < Seconds(last.st_mtim) + 1) {
      Log("throttled");
      sleep(1);
    }
    MakeFolders(Path());
    utimensat(AT_FDCWD, scratch.c_str(), nullptr, 0);
    rename(scratch.c_str(), Path().c_str());
  }
};

struct Reader {
  Object object;
  std::mutex lock;
  string buffer;
  uint64_t start = 0;
  bool has_the_end = false;

  // Each download finds the object afresh, so one that has been removed is gone at once.
  int64_t Download(uint64_t offset, size_t n, string* into, TF_Status* status) {
    into->clear();
    if (!object.Request("read", status)) return -1;
    int file = open(object.Path().c_str(), O_RDONLY);
    struct stat facts;
    if (file < 0 || fstat(file, &facts) || !S_ISREG(facts.st_mode)) {
      close(file);
      object.Fail(status, TF_NOT_FOUND, "HTTP 404");
      return -1;
    }
    size_t left = uint64_t(facts.st_size) > offset ? facts.st_size - offset : 0;
    into->resize(n < left ? n : left);
    into->resize(pread(file, into->data(), into->size(), offset));
    close(file);
    object.Log("read", into->size());
    return into->size();
  }
};

int64_t Read(const TF_RandomAccessFile* file, uint64_t offset, size_t n, char* out,
             TF_Status* status) {
  Reader& reader = *static_cast<Reader*>(file->plugin_file);
  std::lock_guard<std::mutex> hold(reader.lock);
  Ok(status);
  size_t done = 0, ahead = ReadAhead();
  if (n > ahead) {
    string direct;
    if (reader.Download(offset, n, &direct, status) < 0) return -1;
    done = direct.copy(out, n);
  } else {
    uint64_t end = reader.start + reader.buffer.size();
    if (offset >= reader.start && offset < end) {
      done = reader.buffer.copy(out, n, offset - reader.start);
    }
    if (done < n && !(reader.has_the_end && offset + done >= end)) {
      reader.start = offset + done;
      reader.has_the_end = false;
      if (reader.Download(reader.start, ahead, &reader.buffer, status) < 0) return -1;
      reader.has_the_end = reader.buffer.size() < ahead;
      done += reader.buffer.copy(out + done, n - done);
    }
  }
  if (done < n) TF_SetStatus(status, TF_OUT_OF_RANGE, "EOF reached");
  return done;
}

struct Writer {
  Object object;
  FILE* local = tmpfile();
  bool has_changed = true;
};

Writer& WriterOf(const TF_WritableFile* file) { return *static_cast<Writer*>(file->plugin_file); }

void Append(const TF_WritableFile* file, const char* data, size_t n, TF_Status* status) {
  fwrite(data, 1, n, WriterOf(file).local);
  WriterOf(file).has_changed = true;
  Ok(status);
}

void Upload(const TF_WritableFile* file, TF_Status* status) {
  Writer& writer = WriterOf(file);
  Ok(status);
  if (!writer.has_changed || !writer.object.Request("write", status)) return;
  string scratch = writer.object.Scratch(), block(1 << 20, 0);
  FILE* upload = fopen(scratch.c_str(), "w");
  rewind(writer.local);
  while (size_t n = fread(block.data(), 1, block.size(), writer.local)) {
    fwrite(block.data(), 1, n, upload);
  }
  writer.object.Log("write", ftell(upload));
  fclose(upload);
  writer.object.Publish(scratch);
  writer.has_changed = false;
}

void Stat(const TF_Filesystem*, const char* uri, TF_FileStatistics* out, TF_Status* status) {
  Object object(uri);
  struct stat facts;
  if (!object.Request("stat", status)) return;
  object.Log("stat");
  if (stat(object.Path().c_str(), &facts)) return void(object.Fail(status, TF_NOT_FOUND, "HTTP 404"));
  out->is_directory = S_ISDIR(facts.st_mode);
  out->length = out->is_directory ? 0 : facts.st_size;
  out->mtime_nsec = Seconds(facts.st_mtim) * 1e9;
}

void Remove(const TF_Filesystem*, const char* uri, TF_Status* status) {
  Object object(uri);
  if (!object.Request("delete", status)) return;
  object.Log("delete");
  if (remove(object.Path().c_str())) {
    object.Fail(status, errno == ENOENT ? TF_NOT_FOUND : TF_FAILED_PRECONDITION, strerror(errno));
  }
}

// A copy and then a removal, so a process that dies between them leaves both objects.
void Rename(const TF_Filesystem* system, const char* from, const char* to, TF_Status* status) {
  Object source(from), target(to);
  if (!target.Request("copy", status)) return;
  string scratch = target.Scratch();
  if (link(source.Path().c_str(), scratch.c_str())) {
    if (errno == ENOENT) return void(source.Fail(status, TF_NOT_FOUND, "HTTP 404"));
    source.Log("refused");
    return void(source.Fail(status, TF_UNIMPLEMENTED, "A bucket cannot rename a folder"));
  }
  target.Log("copy");
  target.Publish(scratch);
  unlink(scratch.c_str());
  Remove(system, from, status);
}

void MakeMarker(const TF_Filesystem*, const char* uri, TF_Status* status) {
  Object object(uri);
  if (object.Request("stat", status)) MakeFolders(object.Path() + "/");
}

int List(const TF_Filesystem*, const char* uri, char*** entries, TF_Status* status) {
  Object object(uri);
  if (!object.Request("list", status)) return -1;
  object.Log("list");
  std::vector<string> names = Names(object.Path());
  *entries = static_cast<char**>(calloc(names.size() + 1, sizeof(char*)));
  for (size_t n = 0; n < names.size(); ++n) {
    struct stat facts;
    bool is_prefix = !stat((object.Path() + "/" + names[n]).c_str(), &facts) && S_ISDIR(facts.st_mode);
    (*entries)[n] = strdup((names[n] + (is_prefix ? "/" : "")).c_str());
  }
  return names.size();
}

template <typename T>
T* Zeroed() {
  return static_cast<T*>(calloc(1, sizeof(T)));
}

}  // namespace

void TF_InitPlugin(TF_FilesystemPluginInfo* info) {
  info->plugin_memory_allocate = malloc;
  info->plugin_memory_free = free;
  info->num_schemes = 1;
  auto* ops = info->ops = Zeroed<TF_FilesystemPluginOps>();
  TF_SetFilesystemVersionMetadata(ops);
  ops->scheme = strdup("bucket");

  auto* reading = ops->random_access_file_ops = Zeroed<TF_RandomAccessFileOps>();
  reading->cleanup = [](TF_RandomAccessFile* file) { delete static_cast<Reader*>(file->plugin_file); };
  reading->read = Read;

  auto* writing = ops->writable_file_ops = Zeroed<TF_WritableFileOps>();
  writing->cleanup = [](TF_WritableFile* file) {
    TF_Status* ignored = TF_NewStatus();
    Upload(file, ignored);  // The client's destructor closes the file too.
    TF_DeleteStatus(ignored);
    fclose(WriterOf(file).local);
    delete &WriterOf(file);
  };
  writing->append = Append;
  writing->tell = [](const TF_WritableFile* file, TF_Status* status) -> int64_t {
    Ok(status);
    return ftell(WriterOf(file).local);
  };
  writing->flush = writing->sync = writing->close = Upload;

  auto* system = ops->filesystem_ops = Zeroed<TF_FilesystemOps>();
  system->init = [](TF_Filesystem*, TF_Status* status) { Ok(status); };
  system->cleanup = [](TF_Filesystem*) {};
  system->translate_name = [](const TF_Filesystem*, const char* uri) { return strdup(uri); };
  system->new_random_access_file = [](auto*, const char* uri, auto* file, TF_Status* status) {
    file->plugin_file = new Reader{Object(uri)};
    Ok(status);
  };
  system->new_writable_file = [](auto*, const char* uri, auto* file, TF_Status* status) {
    file->plugin_file = new Writer{Object(uri)};
    Ok(status);
  };
  system->new_appendable_file = [](auto*, const char* uri, auto*, TF_Status* status) {
    Object(uri).Log("refused");
    Object(uri).Fail(status, TF_UNIMPLEMENTED, "A bucket cannot append");
  };
  system->stat = Stat;
  system->path_exists = [](const TF_Filesystem* system, const char* uri, TF_Status* status) {
    TF_FileStatistics unused;
    Stat(system, uri, &unused, status);
  };
  system->create_dir = system->recursively_create_dir = MakeMarker;
  system->delete_file = system->delete_dir = Remove;
  system->rename_file = Rename;
  system->get_children = List;
}
