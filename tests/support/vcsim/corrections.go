// Where govmomi 0.24's simulator departs from vSphere in a way that would stop a correct client.
// scripts/get-vcsim.sh adds this file to that package, and renames each method X here to stockX there.
//
// What the simulator merely fails to refuse (an eleventh NIC, removing a group in use) stays so:
// the tests need it to show that the driver refuses these itself.
package simulator

import (
	"net/http"
	"strconv"
	"sync"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
)

var oneRequest sync.Mutex

// Replies are encoded outside the objects' locks, so a read beside a write could be torn.
// A client must therefore poll: WaitForUpdates would block every other request.
func (s *Service) ServeSDK(w http.ResponseWriter, r *http.Request) {
	oneRequest.Lock()
	defer oneRequest.Unlock()
	s.stockServeSDK(w, r)
}

// A standard group's name is unique on its host. Hosts with the same name share one Network.
func (s *HostNetworkSystem) AddPortGroup(ctx *Context, c *types.AddPortGroup) soap.HasFault {
	spec, info := c.Portgrp, s.NetworkInfo
	for _, group := range info.Portgroup {
		if group.Spec.Name == spec.Name {
			return &methods.AddPortGroupBody{Fault_: Fault("", &types.AlreadyExists{Name: spec.Name})}
		}
	}
	for _, vswitch := range info.Vswitch {
		if vswitch.Name != spec.VswitchName {
			continue
		}
		if folder := s.folder(); Map.FindByName(spec.Name, folder.ChildEntity) == nil {
			network := &mo.Network{Name: spec.Name}
			network.Entity().Name = spec.Name
			folderPutChild(ctx, &folder.Folder, network)
		}
		group := types.HostPortGroup{Key: "key-vim.host.PortGroup-" + spec.Name, Spec: spec}
		info.Portgroup = append(append([]types.HostPortGroup{}, info.Portgroup...), group)
		return &methods.AddPortGroupBody{Res: &types.AddPortGroupResponse{}}
	}
	return &methods.AddPortGroupBody{Fault_: Fault("", &types.NotFound{})}
}

// The Network stays, as other hosts and guests may name it.
func (s *HostNetworkSystem) RemovePortGroup(c *types.RemovePortGroup) soap.HasFault {
	var kept []types.HostPortGroup
	for _, group := range s.NetworkInfo.Portgroup {
		if group.Spec.Name != c.PgName {
			kept = append(kept, group)
		}
	}
	if len(kept) == len(s.NetworkInfo.Portgroup) {
		return &methods.RemovePortGroupBody{Fault_: Fault("", &types.NotFound{})}
	}
	s.NetworkInfo.Portgroup = kept
	return &methods.RemovePortGroupBody{Res: &types.RemovePortGroupResponse{}}
}

// A new switch has the MTU that was asked for.
func (s *HostNetworkSystem) AddVirtualSwitch(c *types.AddVirtualSwitch) soap.HasFault {
	reply := s.stockAddVirtualSwitch(c)
	if reply.Fault() == nil && c.Spec != nil {
		s.NetworkInfo.Vswitch[len(s.NetworkInfo.Vswitch)-1].Mtu = c.Spec.Mtu
	}
	return reply
}

// A change that names a changeVersion applies only to that version.
func (vm *VirtualMachine) configure(spec *types.VirtualMachineConfigSpec) types.BaseMethodFault {
	if spec.ChangeVersion != "" && spec.ChangeVersion != vm.Config.ChangeVersion {
		return &types.ConcurrentAccess{}
	}
	version, _ := strconv.Atoi(vm.Config.ChangeVersion)
	vm.Config.ChangeVersion = strconv.Itoa(version + 1)
	return vm.stockconfigure(spec)
}

// A host lists the guests that it has now.
func (vm *VirtualMachine) RelocateVMTask(ctx *Context, c *types.RelocateVM_Task) soap.HasFault {
	source := Map.Get(*vm.Runtime.Host).(*HostSystem)
	reply := vm.stockRelocateVMTask(ctx, c)
	target := Map.Get(*vm.Runtime.Host).(*HostSystem)
	RemoveReference(&source.Vm, vm.Self)
	target.Vm = append(target.Vm, vm.Self)
	return reply
}
