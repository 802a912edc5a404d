# The cases for the installed coaster command. The file "run" sources this one.

coaster() { "$prefix/bin/coaster" "$@"; }

case_command_lists_devices() {
  coaster >listing
  cat listing
  grep -q '^native: .' listing
  grep -q '^opencl: .' listing
  grep -q '^cuda: .' listing
  grep -qE '^  CPU, [1-9][0-9]* compute units, [0-9.]+ [MGT]iB of memory' listing
  grep -q '^The default is ' listing
  [[ $(COASTER_FRAMEWORK=Native coaster devices) == *"The default is native: "* ]]
  [[ $(coaster DEVICES NATIVE | grep -c '^[a-z]') == 1 ]]
}

case_command_says_why_unavailable() {
  mkdir no-drivers
  export OCL_ICD_VENDORS=$PWD/no-drivers OCL_ICD_FILENAMES= CUDA_VISIBLE_DEVICES=
  coaster devices >listing
  grep -iE '^opencl: OpenCL is unavailable: .*(platform|libOpenCL)' listing
  grep -iE '^cuda: CUDA is unavailable: .*(device|libcuda)' listing
  fails_with 1 "cuda: CUDA is unavailable: " coaster devices cuda
  fails_with 1 "opencl: OpenCL is unavailable: " coaster rates opencl
}

case_command_measures_rates() {
  coaster rates --size 1m >table 2>errors
  cat table errors
  [[ ! -s errors ]]
  [[ $(grep -cE '^ +1 MiB( +[0-9]+\.[0-9]{2}){4}$' table) == $(coaster | grep -c 'compute units') ]]
  [[ $(coaster rates native | grep -cE '^ +(4 KiB|1 MiB|16 MiB|256 MiB) ') == 4 ]]
}

case_command_shows_progress_on_a_terminal() {
  TERM=xterm COMMAND=$prefix/bin/coaster SHELL=/bin/sh \
    script --quiet --return --command '"$COMMAND" rates native --size 4K' screen
  grep -qE '\[#+-+\] +[0-9]+%' screen
}

case_command_refuses_bad_input() {
  local size
  fails_with 2 "unexpected argument 'vulkan'" coaster devices vulkan
  fails_with 2 "unexpected argument 'cuda'" coaster rates native cuda
  fails_with 2 "expected a size after" coaster rates --size
  for size in "" 0 -1 1.5M 12Q 99999999999999999999 99999999999G; do
    fails_with 2 "not '$size'" coaster rates --size "$size"
  done
  fails_with 1 OUT_OF_MEMORY coaster rates native --size 999999999G
  COASTER_FRAMEWORK=vulkan fails_with 1 vulkan coaster
  [[ $(coaster --help) == Usage:* ]]
}
