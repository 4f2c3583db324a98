# Builds the simulator against the torch and the CUDA headers of the virtual environment ENV, into ENV/simulator.
SITE := $(firstword $(wildcard $(ENV)/lib/python3*/site-packages))
OUT := $(ENV)/simulator

INCLUDES := -I. $(addprefix -isystem $(SITE)/,nvidia/cu13/include nvidia/nccl/include torch/include)
# Integer reductions overflow as they do on a GPU.
CXXFLAGS := -std=c++20 -O1 -g1 -fPIC -pthread -fwrapv -Wall -MMD -MP
objects = $(patsubst %.cpp,$(OUT)/%.o,$(wildcard $(1)))

all: $(OUT)/operators.so $(OUT)/libcuda.so.1 $(OUT)/libnvidia-ml.so.1

$(OUT)/operators.so: $(call objects,aten/*.cpp)
	$(CXX) -shared -o $@ $^ -L$(SITE)/torch/lib -Wl,-rpath,$(SITE)/torch/lib -lc10 -lc10_cuda -ltorch_cpu

# torch opens the driver and NVML by name, so the library has the names of both.
$(OUT)/libcuda.so.1: $(call objects,cuda/*.cpp nccl/*.cpp)
	$(CXX) -shared -pthread -o $@ $^ -Wl,-soname,libcuda.so.1

$(OUT)/libnvidia-ml.so.1: | $(OUT)/libcuda.so.1
	ln -sf libcuda.so.1 $@

$(OUT)/%.o: %.cpp Makefile
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) $(INCLUDES) -c -o $@ $<

-include $(wildcard $(OUT)/*/*.d)
