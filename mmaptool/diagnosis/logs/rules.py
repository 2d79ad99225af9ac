"""The known errors.

The first rule that matches a message takes it, so the particular come before the general.
"""

from __future__ import annotations

from mmaptool.diagnosis.logs.wording import Rule, Weight
from mmaptool.findings import Code

SHM, COMMIT, KILL, REFUSED = Code.SHM_FULL, Code.COMMIT_LIMIT, Code.HOST_OOM_KILL, Code.HOST_ALLOC_REFUSED
ADDRESSES, FILES, MAPS, GPU = Code.ADDRESS_SPACE, Code.OPEN_FILES, Code.MAP_COUNT, Code.GPU_OOM
PINNED, PICKLED, SHORT, DISK = Code.PINNED_ALLOC, Code.PICKLED_DATA, Code.FILE_TRUNCATED, Code.DISK_FULL
SYMPTOM, WARNING, OTHER_REASON, LEAD = Weight.SYMPTOM, Weight.WARNING, Weight.OTHER_REASON, Weight.LEAD

# The text of a system error is localized and its number is not, so both are listed.
ENOMEM = "{cannot allocate memory|errno 12|os error 12)|: enomem}"
ENOSPC = "{no space left on device|errno 28]|os error 28)|error: enospc}"
MEMORY_ERROR = "{^MemoryError$|^MemoryError:|^MemoryError()|caught MemoryError in|.MemoryError:}"
CUDA_OOM = (
    "{cuda error out of memory|cuda runtime error (2)|cudaErrorMemoryAllocation|hip error out of memory"
    "|cuda failure out of memory|cuda failure 2 out of memory}"
)
ONEAPI_OR_VULKAN = "{UR_RESULT|ZE_RESULT|PI|VK}_ERROR"

IN_SHM = (
    r"/dev/shm|/torch_\d|/psm_|shm_open|shared_?memory|semlock|synchronize\.py|posix_fallocate.*nccl|nccl.*fallocate"
)
IN_PICKLING = r"forkingpickler|reduction\.(py|dump|pickle)|from_parent|to_child|popen_(spawn|forkserver)"
IN_PICKLING += r"|pickler\.dump|cloudpickle|_dill\.py"
IN_SAVING = r"torch[/\\]serialization\.py"  # torch.save pickles too, and for no worker
IN_PINNING = r"pin_memory(\(|=true|\.py)|pinned_?mem|host_?alloc|mallochost|hostregister|pin memory thread"
ON_A_GPU = r"(cuda|gpu|cudnn|nvidia|vulkan|rocm)"
ON_WINDOWS = r"[a-z]:\\|\\site-packages\\"
# These share an error number or a phrase with a memory failure, and are something else.
THREADS = r"native thread|new thread"
WATCHERS = r"inotify|fsnotify|file watchers|watch limit"
OTHER_TABLES = WATCHERS + r"|semget|semaphore set|keyring|session key|bpf_|libusb|vidioc|cpuset|mkdir /sys/fs/cgroup"

# fmt: off
RULES = (
    # Other reasons for a signal or a broken pickle
    Rule(KILL, "due to {time limit|preemption|node failure|job requeue}", "TERM_{RUNLIMIT|OWNER}", "OOMKilled false",
         "failed liveness probe", "liveness probe failed", "forcefully exiting via", "walltime # exceeded limit",
         "reason DeadlineExceeded", "timeout: sending signal", "timed out. killing", "^kill -{9|KILL}",
         weight=OTHER_REASON),
    Rule(PICKLED, "{cannot|can't} pickle", "finished its bootstrapping phase", "can't get attribute",
         weight=OTHER_REASON),

    # mmaptool's own refusals
    *(Rule(code, f"cannot fit ({code})") for code in Code),

    # Slurm's report of a kill names the node, which is often called something like gpu-07.
    Rule(KILL, "task{|s} #{|-#}: out of memory", "tasks #{|-#},#{|-#|,#|,#-#|-#,#|-#,#-#}: out of memory"),

    # Pinning
    Rule(Code.PIN_CUDA_TENSOR, "cannot pin 'torch.{cuda|xpu|mps|npu|hip}", "cannot pin 'CUDA"),
    Rule(Code.PIN_CUDA_TENSOR, "only {dense |}CPU {tensors|memory} can be pinned", unless="sparse"),
    Rule(Code.OVERLAPPING_TENSOR, "more than one element of the written-to tensor"),
    Rule(PINNED, "synchronous transfer as pinned memory", weight=WARNING),
    Rule(PINNED, "{could not|failed to|unable to|cannot} allocate {*|}pinned {host |system |}memory",
         "pinned memory alloc* failed", "failed to alloc # bytes on host",
         "{cudaHostAlloc|cudaMallocHost|cuMemHostAlloc|hipHostMalloc} failed", "{failed|unable} to {mlock|pin memory}",
         "mlock failed", "RLIMIT_MEMLOCK is too"),
    Rule(PINNED, "out of memory at *HostAllocator"),
    Rule(PINNED, "CUDA error: invalid argument", when=IN_PINNING, weight=SYMPTOM),
    Rule(PINNED, CUDA_OOM, ENOMEM, "CUDA out of memory", when=IN_PINNING + "|ibv_(reg|create)|mlock", unless="gpu \\d"),

    # The GPU
    Rule(Code.CUDA_AFTER_FORK, "cannot re-initialize {CUDA|XPU} in forked subprocess"),
    Rule(Code.CUDA_AFTER_FORK, "CUDA error: initialization error",
         when=r"worker\.py|fetch\.py|collate\.py|__getitem__"),
    Rule(REFUSED, "OOM when allocating tensor", "ran out of memory", when=r"device:cpu|allocator \(?(cpu|mklcpu)"),
    Rule(GPU, "allocator * ran out of memory trying", when="not a failure|freed_by_count", weight=WARNING),
    Rule(GPU, "{CUDA|HIP|XPU|NPU|MPS backend} out of memory", "OOM when allocating tensor", "hipErrorOutOfMemory",
         "{torch|cuda|cuda.memory}.OutOfMemoryError:", "out of memory to allocate # bytes", "bytes (allocated so far",
         "allocator (GPU_* ran out of memory", "from device: CUDA_ERROR_OUT_OF_MEMORY", "cudaMalloc failed",
         "{CUBLAS|CUDNN|CUSOLVER|CUSPARSE}_STATUS_ALLOC_FAILED", "CUFFT_ALLOC_FAILED", "RMM_ERROR_OUT_OF_MEMORY",
         "bad_alloc: {out_of_memory|RMM failure|CUDA error}", "ran out of memory in memory space hbm",
         "failed to CUDA {calloc|malloc}", "{Vk|VK_}ErrorOutOfDeviceMemory", "OUT_OF_DEVICE_MEMORY",
         "CL_MEM_OBJECT_ALLOCATION_FAILURE", "kIOGPUCommandBufferCallbackErrorOutOfMemory",
         "not enough GPU video memory", "allocation on device # would exceed", "error: allocation on device",
         "cuMemAlloc failed: out of memory", "no available memory for the cache blocks", "out of memory error on GPU",
         "error: invalid buffer size: #", ONEAPI_OR_VULKAN + "_{OUT_OF_DEVICE_MEMORY|MEM_OBJECT_ALLOCATION_FAILURE}",
         "{attempting to|failed to} {allocate|reserve} * {hbm|on device|device memory}",
         "dst tensor is not initialized", "failed to allocate memory for requested buffer",
         "ResourceExhaustedError* failed to allocate memory"),
    Rule(GPU, "RESOURCE_EXHAUSTED out of memory while trying",
         "RESOURCE_EXHAUSTED {failed to allocate|error allocating}"),
    Rule((GPU, REFUSED), "RESOURCE_EXHAUSTED out of memory"),
    Rule((GPU, PINNED), CUDA_OOM, "CUDA {driver error|failed with error|error 2} out of memory",
         "cuda* (2 vs. 0) out of memory"),
    Rule((GPU, PINNED), "{:|(|'|error} out of memory", when=ON_A_GPU + r".{0,60} out of memory"),
    Rule(GPU, "{failed to|unable to|could not|cannot} allocate {GPU|device|CUDA|video} memory", "GPU out of memory",
         "failed to allocate CUDA# buffer", "{ran|is|error} out of {GPU|device|video} memory"),

    # Windows
    Rule(COMMIT, "{WinError|os error|error code|last error|with error|errno|os code} 1455", "WinError 1455]",
         "{code|status} 0xC000012D", "paging file is too small", "页面文件太小", "分頁檔太小",
         "ページング ファイルが小さすぎる", "페이징 파일이 너무 작", "Auslagerungsdatei ist zu klein",
         "fichier de pagination est insuffisant", "Файл подкачки слишком мал",
         "archivo de paginación es demasiado pequeño", "arquivo de paginação é muito pequeno",
         "file di paging è troppo piccolo", "diagnosed a low virtual memory condition"),
    Rule(COMMIT, "WinError 1450]", "error code <1450>", "os error 1450)", "insufficient system resources exist"),
    Rule((COMMIT, SHM), "couldn't {open|map view of} shared file", unless=r"code:<(2|5|87|183)>"),
    Rule((ADDRESSES, COMMIT), "{WinError 8|[Error 8}]", "not enough {storage is|memory resources are} available to"),
    Rule(Code.FILE_LOCKED, "{WinError|os error|error code|os code} 1224", "user-mapped section open"),
    Rule(Code.FILE_LOCKED, "{WinError 32|[Error 32}]", "because it is being used by another process",
         unless=r"rollover|logging|\.log\b"),
    Rule(Code.FILE_LOCKED, "errno 22] invalid argument: '", when=r"\\memmap\.py|\\numpy_pickle\.py", weight=SYMPTOM),

    # Descriptors
    Rule(FILES, "too many open files", "errno 24]", "os error 24)", "error: EMFILE", "received # items of ancdata",
         "error: too many fds", "too many references: cannot splice", "filedescriptor out of range in select",
         "VFS: file-max limit", "no file descriptors available", unless=WATCHERS),
    Rule((FILES, SHM), "unable to open shared memory object <*> in read-write mode",
         unless=r"mode: (no such|permission|read-only|file exists|function not|no space|invalid|operation)"),

    # Shared memory
    Rule(SHM, "unable to allocate shared memory(shm)", "unable to {write to|resize} file </torch_",
         "failed to extend /dev/shm", "bus error encountered in worker", "is killed by signal: bus error",
         "workers are out of shared memory", "{not enough|insufficient} {free |}space {in|on} /dev/shm",
         "no space left on device /dev/shm", "/dev/shm {is full|is too small|has insufficient}",
         "usage of EmptyDir volume *shm* exceeds", "{insufficient|not enough} shared memory (shm)",
         "exceeds {/dev/shm size|memory available in /dev/shm}", unless="too many open"),
    Rule(SHM, "error while creating shared memory segment", unless=r"cuda failure|error: (no such|permission|invalid)"),
    Rule(SHM, ENOSPC, when=IN_SHM, unless=OTHER_TABLES),
    Rule(SHM, "/dev/shm has only # bytes available", weight=WARNING),
    Rule((SHM, SHORT, DISK), "^bus error", "bus error (core dumped)", "{signal|with|by|received|caught|signals} SIGBUS",
         "signal {7|10} {SIGBUS|bus error}", "signal bus error", "^SIGBUS", "{exit|return} code {135|-7}",
         "exit{ed with code| status|ed} 135", "总线错误", "バスエラー", "Bus-Zugriffsfehler", "Erreur du bus",
         unless="pcie|aer:|i2c|address alignment|adraln", weight=SYMPTOM),

    # Data sent to a worker
    Rule(PICKLED, "cannot serialize a {bytes object|string} larger than 4",
         "serializing a {bytes object|string} larger than 4"),
    Rule(PICKLED, "reason: 'MemoryError(", "could not serialize object: MemoryError", "^MemoryError when serializing"),
    Rule(PICKLED, MEMORY_ERROR, "unable to allocate #", when=IN_PICKLING, unless=IN_SAVING),
    Rule(PICKLED, "'i' format requires -2147483648 <= number", unless=r"pack\((?!.!i)"),
    Rule(PICKLED, "pickle data was truncated", "errno 22] invalid argument", when=IN_PICKLING, weight=SYMPTOM),
    Rule(SHORT, "pickle data was truncated", "EOFError: ran out of input", when=r"(pickle|torch|module)\.load\(",
         unless=IN_PICKLING),
    Rule((PICKLED, SHORT), "pickle data was truncated", weight=SYMPTOM),

    # Kills
    Rule(KILL, "out of memory: kill{ed|} process", "out of memory (oom_kill_allocating_task)", "invoked oom-killer",
         "oom_reaper: reaped", "oom-kill:constraint", "memory cgroup out of memory", "killed process # * total-vm",
         "detected # oom kill event", "exceeded {job|step|step/job} memory limit",
         "exceeded memory limit (#", "state {OUT_OF_MEMORY|OUT_OF_ME+}", "OUT_OF_ME{MORY|+} 0:125", "TERM_MEMLIMIT",
         "job killed: {mem|vmem} #", "OOMKilled true", "{reason|status|was|been|got|is|terminated|error} OOMKilled",
         "#/# OOMKilled", "^OOMKilled$", "low on resource: memory", "system OOM encountered",
         "killed by the {kernel |}OOM killer", "result 'oom-kill'", "due to memory pressure",
         "systemd-oomd killed {#|some} process", "due to memory used (#",
         "due to the node running low on memory", "memory on the node * was above",
         "worker * exceeded #% memory budget", "running beyond physical memory limits", "for exceeding * memory limits",
         "sending SIG{TERM|KILL} to process * badness", "session crashed after using all available RAM",
         "tried to allocate more memory than is available", "gone over * memory limit",
         "exceeded {its|the} memory limit", "reason OOMKilling", "error R15 (memory quota",
         "OutOfMemoryError: container killed", "more than * of the memory on node", unless=r"detected 0 oom"),
    Rule(KILL, "killed by signal: killed", "^Killed$", "^Killed: 9", "line #: # killed", "^+ killed",
         "# killed {python|torchrun}", "zsh: killed", "{signal|with|by|received|sent|signals|are} SIGKILL", "signal 9",
         "signal killed", "task{|s} #{|-#}: killed", "{exit|return|error} code {137|-9}",
         "exit{ed with code|ed with status|ed with| status|ed} {137|-9}", "non-zero code 137", "] error 137",
         "^{已杀死|已被砍掉|強制終了|Getötet|Убито|Processus arrêté}$", unless=r"sending|escalat|jobs?:?\d* killed",
         weight=SYMPTOM),
    Rule(KILL, "subprocesses has abruptly died during", weight=SYMPTOM),

    # Mappings
    Rule(MAPS, "max_map_count * {is too low|exceeded|reached}",
         "{exceeded|reached|hit} {the |vm.|the vm.|}max_map_count"),
    Rule((MAPS, SHM), "you tried to mmap 0GB"),
    Rule((MAPS, ADDRESSES), "unable to mmap # bytes", when=r"mmap \d{1,8} bytes",
         unless=r">: (?!cannot alloc)[a-z]{3}"),
    Rule((ADDRESSES, MAPS), "unable to mmap # bytes from file </torch_*" + ENOMEM),
    Rule((REFUSED, COMMIT, ADDRESSES), "unable to mmap # bytes", "you tried to mmap #",
         unless=r">: (?!cannot alloc)[a-z]{3}"),
    Rule((MAPS, ADDRESSES), "memory mapping file failed: cannot allocate", "OutOfMemoryError: map failed"),
    Rule(ADDRESSES, "failed to map segment from shared object", "cannot map zero-fill pages",
         "exceeded virtual memory limit", "virtual memory exhausted",
         "memory mapped {length|size} {must be positive|is too large}", "mmap length is too large",
         "failed to reserve * {virtual|address space}", unless="operation not permitted|permission denied"),
    Rule((ADDRESSES, MAPS, REFUSED), ENOMEM, when=r"mmap|memmap|memory.?map", unless=r"mmap\(-1"),

    # Allocations
    Rule((REFUSED, COMMIT), "vm_enough_memory: pid"),
    Rule((REFUSED, COMMIT), "DefaultCPUAllocator: not enough memory"),
    Rule((REFUSED, COMMIT), MEMORY_ERROR, "unable to allocate #", when=ON_WINDOWS),
    Rule((REFUSED, COMMIT), ENOMEM, when=r"fork|_execute_child"),
    Rule(REFUSED, "unable to allocate * for {an |}array", "unable to allocate array with shape", "ArrayMemoryError:",
         "DefaultCPUAllocator: can't allocate memory", "posix_memalign* 12 vs 0", "$ Torch: not enough memory",
         "{malloc|realloc} of size # failed", "memory allocation of # bytes failed", "cannot allocate vector of size",
         "std::bad_alloc", ": bad allocation", "C10 out of memory", "insufficient memory for the Java Runtime",
         "(-4:insufficient memory)", "C error: out of memory", "error: could not allocate # bytes",
         "{code|status} 0xC0000017", "OutOfMemoryError: {Java heap space|GC overhead}",
         "JavaScript heap out of memory"),
    Rule((REFUSED, GPU), ONEAPI_OR_VULKAN + "_OUT_OF_HOST_MEMORY"),
    Rule((REFUSED, ADDRESSES), MEMORY_ERROR, "memory allocation still failed", "fatal error: runtime: out of memory"),
    Rule((REFUSED, ADDRESSES, MAPS), ENOMEM, unless="static tls"),
    Rule((REFUSED, GPU), "^out of memory$", "OutOfMemoryError:", "ran out of memory", "(out of memory)",
         "{failed to|unable to|could not|couldn't|cannot|can't} allocate {# bytes|# MB|# MiB|#.# GiB|#.# MiB|#.# GB}",
         "{failed to|unable to|could not|couldn't} allocate {enough |}memory", unless=THREADS, weight=SYMPTOM),
    Rule((REFUSED, GPU), "{:|(|-|,|]|is|went|error} out of memory", "not enough memory to", "memory allocation failed",
         when=r"(error|fail|fatal|exception|abort).{0,200} (out of memory|enough memory|allocation)", unless=THREADS,
         weight=SYMPTOM),

    # Files
    Rule(SHORT, "mmap {length|offset} is greater than file size", "cannot mmap an empty file",
         "failed to read all data for array", "EOF: reading {array|magic}", "error: no data left in file",
         "file may have been truncated", "file is truncated", "is smaller than the required mapping size",
         "unexpected EOF, expected # more bytes", "truncated file: eof", "failed finding central directory",
         "MetadataIncompleteBuffer", "file not fully covered", "truncated record at",
         "deserializing header: {HeaderTooSmall|InvalidHeaderLength}", "compressed file ended before the end-of-stream",
         "expected to {be able to |}read # {metadata |}bytes", "file is too small to be a well-formed",
         "error: truncated file", "Parquet file size is # bytes", "unexpected end of data$",
         "gzip: * unexpected end of file", "data is not within the file bounds", "unexpected EOF in archive"),
    Rule(SHORT, "cannot reshape array of size", "buffer is {too small for|smaller than} requested",
         when=r"array\.shape=shape|read_array|memmap|mmap"),
    Rule(SHORT, "magic bytes not found in footer", "size of available data is not a multiple of", weight=SYMPTOM),
    Rule(DISK, "not enough free {disk |}space to", "disk quota exceeded", "error: disk full", "failed: disk full",
         "errno 122]", "os error 122)", "WinError {112|39}]", "not enough space on the disk",
         "error: # requested and # written", "PytorchStreamWriter failed writing file",
         "low on resource: ephemeral-storage", "ephemeral local storage usage exceeds", "error: not enough disk space",
         "database or disk is full", "kind: StorageFull", unless=OTHER_TABLES),
    Rule(DISK, ENOSPC, when=r"device\W*(/|[a-z]:\\|\.+/|\w+[/.]\w)|file write failed",
         unless=OTHER_TABLES + "|pymp-|joblib"),
    Rule((DISK, SHM), ENOSPC, unless=OTHER_TABLES),
    # torch.save says this as it closes a file that any error left unfinished.
    Rule((DISK, REFUSED), "unexpected pos # vs #", weight=SYMPTOM),
    Rule(DISK, "write(): fd # failed with input/output error", "problem writing element # to file", weight=SYMPTOM),

    # Deaths that give no reason
    Rule((), "DataLoader worker * exited unexpectedly", "pin memory thread exited unexpectedly",
         "kernel appears to have died", "process pool was terminated abruptly", "executor was unexpectedly terminated",
         weight=LEAD),
    Rule(REFUSED, "can't start new thread", "pthread_create failed", weight=Weight.HINT),
    Rule(SHM, "errno 27] file too large", weight=Weight.HINT),
)
# fmt: on
